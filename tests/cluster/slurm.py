"""A real Slurm on the hosts of a rig, which ends with it."""

import shutil

from tests import jobs
from tests.conftest import require

STATE = "/run/rig/slurm"
CONFIG = f"""
ClusterName=rig
SlurmctldHost=n1
SlurmUser=root
AuthInfo=socket=/run/host/munge.socket
StateSaveLocation={STATE}/controller
SlurmdSpoolDir={STATE}/spool-%n
SlurmctldPidFile={STATE}/controller.pid
SlurmdPidFile={STATE}/%n.pid
SlurmctldLogFile={STATE}/controller.log
SlurmdLogFile={STATE}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
TmpFS=/dev/shm
MessageTimeout=60
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=n[1-2] CPUs=4
PartitionName=main Nodes=n[1-2] Default=YES State=UP
"""
START_MUNGE = f"""munged --key-file {STATE}/munge.key --socket /run/host/munge.socket \
    --pid-file /run/host/munge.pid --log-file /run/host/munge.log --seed-file /run/host/seed"""
ENDED = "COMPLETED|FAILED|CANCELLED|TIMEOUT|NODE_FAIL"


class Slurm:
    def __init__(self, rig):
        programs = ("mungekey", "munged", "slurmctld", "slurmd", "sbatch")
        require(all(map(shutil.which, programs)), "Slurm is missing: run .ci/system_packages")
        self.rig = rig
        state = rig.path("n1", STATE)
        for name in ("controller", "spool-n1", "spool-n2"):
            (state / name).mkdir(parents=True)
        (state / "slurm.conf").write_text(CONFIG)
        (state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 needs systemd
        self.run(f"mungekey --create --keyfile {STATE}/munge.key")
        self.run(f"{START_MUNGE} && slurmctld && slurmd")
        self.run(f"{START_MUNGE} && slurmd", host="n2")

    def start(self, command, host="n1", cwd="/", **variables):
        environment = {"SLURM_CONF": f"{STATE}/slurm.conf", **variables}
        return self.rig.start(host, command, cwd=cwd, environment=environment)

    def run(self, command, **options):
        return jobs.finish(self.start(command, **options)).strip()

    def release(self, job):
        """A requeued job is held for two minutes, but cannot start in the second that it ended."""
        self.run(f"sleep 2; scontrol update JobId={job} StartTime=now")

    def logs(self):
        return "".join(path.read_text() for path in self.rig.path("n1", STATE).glob("*.log"))

    def watch(self, job, states=ENDED):
        """A process that ends, and prints the job's state, once that is one of `states`."""
        state = f"squeue --noheader --states all --job {job} --format %T"
        return self.start(f"until {state} | grep -E '{states}|{ENDED}'; do sleep 0.3; done")
