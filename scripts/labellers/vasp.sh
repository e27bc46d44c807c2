#!/usr/bin/env bash
# A labeller for `learn`. It has NOT been run with VASP. Copy it, and adapt the last lines.
#
# The folder in which you start `learn` needs KPOINTS, POTCAR.Cu and so on for each element, and an
# INCAR with NSW = 0 and ISIF = 2.
set -euo pipefail

cp "$LEARN_DIR/INCAR" "$LEARN_DIR/KPOINTS" .
read -ra elements < <(sed -n 6p POSCAR)
for element in "${elements[@]}"; do
    cat "$LEARN_DIR/POTCAR.$element"
done >POTCAR

# Name the mpirun that VASP was built with. The one on PATH may be mpi_train's own, under which
# another MPI's code runs as 16 lone copies in this folder.
# Under Slurm: srun --overlap vasp_std, or sbatch --wait --ntasks 64 --wrap "srun vasp_std"
"${VASP_MPIRUN:?Set VASP_MPIRUN to the full path of the mpirun that VASP was built with}" -np 16 vasp_std
