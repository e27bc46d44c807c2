"""The run that the tests of this folder spread over hosts."""

from tests import jobs

LAUNCH, SLURM = jobs.REPOSITORY / "launch", jobs.REPOSITORY / "slurm"
# Each new host would otherwise compile the fused kernels for itself.
ARGUMENTS = [*jobs.EXACT, "--epochs", "12", "--no-enable_op_fusion", "--save_path", "results"]


def start_slowly(rig):
    """A link so slow that the run is far from its end when `reach_mid_run` returns."""
    rig.throttle("1mbit")


def reach_mid_run(folder, process):
    """By the second epoch's line, the first one's checkpoint has been written and mirrored."""
    jobs.wait_for(lambda: len(jobs.history(folder / "results")) >= 2, process)
