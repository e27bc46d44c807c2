#!/usr/bin/env bash
# A labeller for `learn`. It has NOT been run with VASP. Copy it, and adapt the last line.
#
# The folder in which you start `learn` needs KPOINTS, POTCAR.Cu and so on for each element, and an
# INCAR with NSW = 0 and ISIF = 2.
set -euo pipefail

cp "$LEARN_DIR/INCAR" "$LEARN_DIR/KPOINTS" .
read -ra elements < <(sed -n 6p POSCAR)
for element in "${elements[@]}"; do
    cat "$LEARN_DIR/POTCAR.$element"
done >POTCAR

# On a cluster: sbatch --wait --ntasks 64 --wrap "srun vasp_std"
mpirun -np 16 vasp_std
