// The one file that is compiled. `tape.py` explains the four sweeps that each step provides.
#include "basis.h"
#include "edge_mlp_backward.h"
#include "encoder.h"
#include "projection.h"
#include "three_body.h"

extern "C" int unit_multiple() { return 2 * LANES; }
extern "C" int has_pair_instruction() { return HAS_PAIR_INSTRUCTION; }

extern "C" Index scratch_size(Index units, Index parts) {
  return shared_scratch_size(units) + parts * part_scratch_size(units);
}
