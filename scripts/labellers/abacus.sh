#!/usr/bin/env bash
# A labeller for `learn`. It has NOT been run with ABACUS. Copy it, and adapt the last line.
#
# The folder in which you start `learn` needs KPT, Cu.upf and so on for each element (and Cu.orb for
# basis_type lcao), and an INPUT with calculation scf, cal_force 1 and cal_stress 1.
# Reading the result needs the extra mpi-train[abacus].
set -euo pipefail

cp "$LEARN_DIR/INPUT" "$LEARN_DIR/KPT" .
find "$LEARN_DIR" -maxdepth 1 \( -name '*.upf' -o -name '*.orb' \) -exec ln -s {} . \;
python - >STRU <<'END'
from pathlib import Path

from ase.io import read
from ase.units import Bohr

atoms = read("structure.xyz")
groups = {symbol: atoms[atoms.symbols == symbol] for symbol in atoms.symbols}
print("ATOMIC_SPECIES")
for symbol, group in groups.items():
    print(symbol, group.get_masses()[0], f"{symbol}.upf")
if all(Path(f"{symbol}.orb").exists() for symbol in groups):
    print("\nNUMERICAL_ORBITAL", *(f"{symbol}.orb" for symbol in groups), sep="\n")
print(f"\nLATTICE_CONSTANT\n{1 / Bohr}\n\nLATTICE_VECTORS")
for vector in atoms.cell:
    print(*vector)
print("\nATOMIC_POSITIONS\nCartesian")
for symbol, group in groups.items():
    print(symbol, 0.0, len(group), sep="\n")
    for position in group.positions:
        print(*position, 1, 1, 1)
END

mpirun -np 16 abacus
