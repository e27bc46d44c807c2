#!/usr/bin/env bash
# Trains on GPU nodes with a CUDA-aware Open MPI and UCX. It has not been run on a GPU.
# No MPI reads an NPU's memory: NPU nodes take tcp.sbatch or ucx.sbatch.
#   sbatch ucx_cuda.sbatch --train_data_path train.xyz
#
# ---- Edit for your site. A line that starts with ## is off. ----
##SBATCH --partition=NAME
#SBATCH --nodes=2
#SBATCH --time=24:00:00
# One task for each card.
#SBATCH --ntasks-per-node=2
# A rank with a card keeps up to five threads busy, and some of them poll.
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:2
# ---- Keep: the warning signal, five minutes before the limit, and the requeue. ----
#SBATCH --job-name=mpi_train
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# ---- Edit for your site. Slurm reads no #SBATCH line below here. ----
# module load cuda openmpi ucx
checkout=${MPI_TRAIN_HOME:-$HOME/mpi_train} # holds launch/ and slurm/
options=(
    --venv "${VIRTUAL_ENV:-$checkout/.venv}"
    --launcher "${MPI_TRAIN_LAUNCHER:-mpirun}" # or srun
    # --interface mlx5_0:1
)
# ----

exec "$checkout/slurm/run.sh" ucx_cuda.sh "${options[@]}" "$@"
