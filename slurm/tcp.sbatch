#!/usr/bin/env bash
# Trains over TCP, on CPU, GPU or NPU nodes.
#   sbatch tcp.sbatch --train_data_path train.xyz
#
# ---- Edit for your site. A line that starts with ## is off. ----
##SBATCH --partition=NAME
#SBATCH --nodes=2
#SBATCH --time=24:00:00
# CPU nodes: the ranks of a node divide its cores. With cards: one task for each card.
#SBATCH --ntasks-per-node=2
# A rank with a card keeps up to five threads busy, and some of them poll.
#SBATCH --cpus-per-task=8
# GPU or NPU nodes. `sinfo -o %G` shows your site's names. Neither line has been run.
##SBATCH --gres=gpu:2
##SBATCH --gres=npu:2
# ---- Keep: the warning signal, five minutes before the limit, and the requeue. ----
#SBATCH --job-name=mpi_train
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# ---- Edit for your site. Slurm reads no #SBATCH line below here. ----
# module load openmpi
checkout=${MPI_TRAIN_HOME:-$HOME/mpi_train} # holds launch/ and slurm/
options=(
    --venv "${VIRTUAL_ENV:-$checkout/.venv}"
    --launcher "${MPI_TRAIN_LAUNCHER:-mpirun}" # or srun
    # --interface 10.0.0.0/24
)
# ----

exec "$checkout/slurm/run.sh" tcp.sh "${options[@]}" "$@"
