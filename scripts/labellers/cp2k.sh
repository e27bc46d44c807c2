#!/usr/bin/env bash
# A labeller for `learn`, for CP2K. Copy it, and adapt the last lines.
#
# The folder in which you start `learn` needs cp2k.inp, with
#   in &GLOBAL      RUN_TYPE ENERGY_FORCE and PRINT_LEVEL MEDIUM
#   in &FORCE_EVAL  STRESS_TENSOR ANALYTICAL, and a &PRINT with &FORCES ON and &STRESS_TENSOR ON
#   in &SUBSYS      @INCLUDE structure.inc, and a &KIND for each element
# Give the files of basis sets and potentials by their full paths, unless they are CP2K's own.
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

# Set CP2K_MPIRUN to the full path of the mpirun that CP2K was built with, or it runs as one
# process. The one on PATH may be mpi_train's own, under which another MPI's code runs as lone copies.
# Under Slurm: launcher=(srun --overlap)
launcher=()
[[ -z ${CP2K_MPIRUN:-} ]] || launcher=("$CP2K_MPIRUN" -np "${CP2K_RANKS:-16}")
program=cp2k.psmp
# A build without MPI serves for one process.
((${#launcher[@]})) || program=$(command -v cp2k.ssmp || echo cp2k.psmp)
# CP2K aborts if its SCF run does not converge, which `learn` then reads and reports.
"${launcher[@]}" "$program" -i cp2k.inp -o cp2k.out || grep -q 'SCF run NOT converged' cp2k.out
