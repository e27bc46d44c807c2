"""The labeller's environment: ours, less all that would make its MPI take itself for our rank."""

import os
import re

from mpi_train.launcher import RANK_VARIABLES, launched_as

ALWAYS = re.compile(r"MPI_TRAIN_(SUPERVISED|RESTARTS|HOSTS_LEFT)|OMPI_MCA_ess\w*|PMIX_(?!MCA_)\w+")
# A launcher's own settings cannot be told from the user's, so under one they all go.
OF_LAUNCHERS = re.compile(
    r"(OMPI_(?!ALLOW_RUN_AS_ROOT)|PMIX?_|PRTE_|ORTE_|OPAL_(?!PREFIX|LIBDIR)|HYDRA_|HYDI_|MPI_LOCAL"
    r"|MPIR_CVAR_CH3_INTERFACE|I_MPI_(HYDRA_UUID|INFO_|PIN_(INFO|MAPPING|UNIT))|MV2_COMM_WORLD_"
    r"|PALS_|HWLOC_(XMLFILE|THISSYSTEM)|MPI4PY_RC_|TORCHELASTIC_|MASTER_(ADDR|PORT)$"
    r"|UCX_(TLS|NET_DEVICES|MEMTYPE_CACHE)$|(LOCAL_)?(RANK|WORLD_SIZE)$)\w*"
)
# A job that the labeller submits would inherit these, and its srun refuse them beside its own.
OF_A_SLURM_REQUEST = re.compile(r"SLURM_(TRES_PER_TASK|MEM_PER_(CPU|GPU|NODE))")
# Those of the allocation stay, so that srun and mpirun still find its nodes.
OF_A_SLURM_STEP = re.compile(
    r"SLURM_(STEP|PROCID|LOCALID|NODEID|GTIDS|TASK_PID|CPU_BIND|MEM_BIND|SRUN_COMM|LAUNCH_NODE|PMI"
    r"|MPI_TYPE|DISTRIBUTION|TOPOLOGY)\w*"
)


def is_launched() -> bool:
    # A batch script has SLURM_PROCID without any srun.
    ranks = set(RANK_VARIABLES) - {"SLURM_PROCID", "RANK"}
    return bool(launched_as()[2] or ranks & os.environ.keys())


def labeller_environment() -> dict[str, str]:
    """`os.environ` is from before MPI started, so it lacks what MPI itself has added since."""
    is_step = "SLURM_STEP_ID" in os.environ
    dropped = [ALWAYS, OF_A_SLURM_REQUEST, *[OF_LAUNCHERS] * is_launched()]
    dropped += [OF_A_SLURM_STEP] * is_step
    kept = {
        name: value
        for name, value in os.environ.items()
        if not any(pattern.fullmatch(name) for pattern in dropped)
    }
    # Our own step holds the job's cores while it sleeps, so another would wait for them for ever.
    return kept | ({"SLURM_OVERLAP": "1"} if is_step else {})
