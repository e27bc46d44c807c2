#!/usr/bin/env bash
# Runs a LAMMPS input with a model, over TCP, on CPU, GPU or NPU nodes.
#   sbatch lammps.sbatch -in in.melt
# To end before the time limit, put `timer timeout 23:50:00` before the input's run, and
# `write_restart` after it.
#
# ---- Edit for your site. A line that starts with ## is off. ----
##SBATCH --partition=NAME
#SBATCH --nodes=2
#SBATCH --time=24:00:00
# CPU nodes: the ranks of a node divide its cores. With cards: one task for each card.
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=8
# GPU or NPU nodes. `sinfo -o %G` shows your site's names. Neither line has been run.
##SBATCH --gres=gpu:2
##SBATCH --gres=npu:2
# ---- Keep: a requeued input would start again, and write over its own results. ----
#SBATCH --job-name=lammps
#SBATCH --no-requeue

# ---- Edit for your site. Slurm reads no #SBATCH line below here. ----
# module load openmpi
# export MPI_TRAIN_LAMMPS=/opt/lammps # if it is neither in the environment nor the system's
checkout=${MPI_TRAIN_HOME:-$HOME/mpi_train} # holds launch/ and slurm/
options=(
    --venv "${VIRTUAL_ENV:-$checkout/.venv}"
    --launcher "${MPI_TRAIN_LAUNCHER:-mpirun}" # or srun
    # --interface 10.0.0.0/24
)
# ----

exec "$checkout/launch/lammps.sh" "${options[@]}" "$@"
