#!/usr/bin/env bash
# A labeller for `learn`, for ABACUS. Copy it, and adapt the last lines.
#
# The folder in which you start `learn` needs an INPUT with calculation scf, cal_force 1 and
# cal_stress 1, and a KPT unless INPUT has kspacing. For each element it needs one pseudopotential,
# such as Cu.upf or Cu_ONCV_PBE-1.0.upf, and for basis_type lcao one such .orb file. Keep the names
# that your earlier labels were made with, since they are compared.
set -euo pipefail

cp "$LEARN_DIR/INPUT" .
[[ ! -e $LEARN_DIR/KPT ]] || cp "$LEARN_DIR/KPT" .
find "$LEARN_DIR/" -maxdepth 1 \( -iname '*.upf' -o -iname '*.orb' \) -exec ln -sf {} . \;
python - >STRU <<'END'
import re
import sys
from pathlib import Path

from ase.io import read
from ase.units import Bohr


def file_of(symbol, suffix):
    names = sorted(path.name for path in Path().iterdir() if path.suffix.lower() == suffix)
    own = [name for name in names if name == symbol + suffix]
    own = own or [name for name in names if re.match(f"{symbol}[._-]", name)]
    if len(own) != 1:
        sys.exit(f"$LEARN_DIR needs one {suffix} file for {symbol}, but has {own or 'none'}.")
    return own[0]


atoms = read("structure.xyz")
groups = {symbol: atoms[atoms.symbols == symbol] for symbol in atoms.symbols}
print("ATOMIC_SPECIES")
for symbol, group in groups.items():
    print(symbol, group.get_masses()[0], file_of(symbol, ".upf"))
if re.search(r"(?im)^\s*(basis_type\s+lcao|init_wfc\s+nao)", Path("INPUT").read_text()):
    print("\nNUMERICAL_ORBITAL", *(file_of(symbol, ".orb") for symbol in groups), sep="\n")
print(f"\nLATTICE_CONSTANT\n{1 / Bohr}\n\nLATTICE_VECTORS")
for vector in atoms.cell:
    print(*vector)
print("\nATOMIC_POSITIONS\nCartesian")
for symbol, group in groups.items():
    print(symbol, 0.0, len(group), sep="\n")
    for position in group.positions:
        print(*position, 1, 1, 1)
END

# Set ABACUS_MPIRUN to the full path of the mpirun that ABACUS was built with, or it runs as one
# process. The one on PATH may be mpi_train's own, under which another MPI's code runs as lone copies.
# Under Slurm: launcher=(srun --overlap)
launcher=()
[[ -z ${ABACUS_MPIRUN:-} ]] || launcher=("$ABACUS_MPIRUN" -np "${ABACUS_RANKS:-16}")
"${launcher[@]}" abacus
