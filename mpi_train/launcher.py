"""What the launcher says about this process, which is known before MPI starts."""

import os

# Each launcher's variables for the rank and the number of ranks. Slurm's come last: under mpirun
# inside a job they describe mpirun's daemons. SLURM_NTASKS is no evidence, since a batch script
# has it without any srun.
LAUNCHER_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("RANK", "LOCAL_WORLD_SIZE"),  # torchrun, which MatterSim's users are used to
)


def launched_as() -> tuple[int, int, str]:
    """Rank, number of ranks, and the variable that gives that number."""
    for rank_variable, size_variable in LAUNCHER_VARIABLES:
        rank, size = os.environ.get(rank_variable, "0"), os.environ.get(size_variable, "")
        if rank.isdigit() and size.isdigit():
            return int(rank), int(size), size_variable
    return 0, 1, ""


def is_automatic_restart() -> bool:
    counts = (os.environ.get(name, "0") for name in ("SLURM_RESTART_COUNT", "MPI_TRAIN_RESTARTS"))
    return any(count not in ("", "0") for count in counts)
