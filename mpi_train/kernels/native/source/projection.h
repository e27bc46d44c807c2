// The atoms' large products, in fp32. Torch's BLAS is far from the peak on recent AMD cores.
#pragma once
#include "layers.h"

// Mirrored in `steps.py`.
struct Projection {
  Matrix weight;  // [4 units, units]
};

inline void project(const Pass& pass, const Projection& step, Direction direction, Matrix values,
                    Matrix bias, Matrix result) {
  Scratch shared = shared_scratch(pass);
  const Layer layer(shared, step.weight.data, 4 * pass.units, pass.units, direction, FP32);
  arrange(pass, layer);
  in_parallel(pass.parts, [=](Index part) {
    Scratch scratch = part_scratch(pass, part);
    Multiplier multiplier(scratch, pass.units, FP32);
    const Range atoms = share_of(pass.atoms, part, pass.parts);
    for (Index first = atoms.begin; first < atoms.end; first += TILE)
      multiplier.apply(layer, result.from(first), values.from(first),
                       smaller(TILE, atoms.end - first), {bias.data, 0});
  });
}

extern "C" void projection_forward(const Pass& pass, const Projection& step, Matrix inputs,
                                   Matrix bias, Matrix outputs) {
  project(pass, step, TO_OUTPUTS, inputs, bias, outputs);
}

extern "C" void projection_backward(const Pass& pass, const Projection& step, Matrix outputs,
                                    Matrix bias, Matrix inputs) {
  project(pass, step, TO_INPUTS, outputs, bias, inputs);
}

// gradient += outputs^T x inputs
extern "C" void projection_gradient(const Pass& pass, Matrix outputs, Matrix inputs,
                                    Matrix gradient) {
  in_parallel(pass.parts, [=](Index part) {
    const Index units = pass.units;
    Scratch scratch = part_scratch(pass, part);
    Multiplier multiplier(scratch, units, FP32);
    // These arrays' strides are powers of two, so each tile is copied to a padded one.
    const Matrix left = scratch.take(TILE, 4 * units), right = scratch.take(TILE, units);
    const Range own = share_of(4 * units, part, pass.parts);
    for (Index first = 0; first < pass.atoms; first += TILE) {
      const Index rows = smaller(TILE, pass.atoms - first), width = own.end - own.begin;
      for (Index row = 0; row < rows; row++) {
        memcpy(left[row], outputs[first + row] + own.begin, width * sizeof(float));
        memcpy(right[row], inputs[first + row], units * sizeof(float));
      }
      multiplier.add_outer(gradient.from(own.begin), left, width, right, units, rows);
    }
  });
}
