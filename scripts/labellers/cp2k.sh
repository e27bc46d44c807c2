#!/usr/bin/env bash
# A labeller for `learn`. It has NOT been run with CP2K. Copy it, and adapt the last line.
#
# The folder in which you start `learn` needs cp2k.inp, with
#   in &GLOBAL      RUN_TYPE ENERGY_FORCE and PRINT_LEVEL MEDIUM
#   in &FORCE_EVAL  STRESS_TENSOR ANALYTICAL, and a &PRINT with &FORCES ON and &STRESS_TENSOR ON
#   in &SUBSYS      @INCLUDE structure.inc, and a &KIND for each element
# Give the files of basis sets and potentials by their full paths.
set -euo pipefail

cp "$LEARN_DIR/cp2k.inp" .
python - >structure.inc <<'END'
from ase.io import read

atoms = read("structure.xyz")
print("&CELL")
for name, vector in zip("ABC", atoms.cell):
    print(name, *vector)
print("&END CELL\n&COORD")
for atom in atoms:
    print(atom.symbol, *atom.position)
print("&END COORD")
END

mpirun -np 16 cp2k.psmp -i cp2k.inp -o cp2k.out
