"""Hosts n1, n2, ... made of Linux namespaces, on a network that reaches nothing else.

    with Rig() as rig:
        rig.hide("n2", folder)
        rig.run("n1", "mpirun -np 2 --host n1,n2 python -m mpi_train", cwd=folder)

Each host has its own name, network card, shared memory, home (with its cache) and TMPDIR. Other
folders are shared until they are hidden. When the rig closes, or this process dies, the kernel ends
every process in it.
"""

import functools
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from tests import jobs

BIN = Path(__file__).resolve().parent / "bin"
SUBNET = "10.77.0"
HOME, TMPDIR = "/run/host/home", "/run/host/tmp"
ISOLATE = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--uts", "--ipc"]

# Process 1 of the rig. It holds the switch, reaps orphans, and lives until its input closes.
SWITCH = """
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/rig /run/host
echo 127.0.0.1 localhost >/run/rig/hosts
mount --bind /run/rig/hosts /etc/hosts
ip link add switch type bridge
ip link set switch up
echo ready
cat
exit  # or bash would become cat, which reaps nothing
"""
PLUG_IN = """
mkdir /run/rig/{host}
echo {address} {host} >>/run/rig/hosts
mkfifo /run/rig/{host}/born
unshare --net --uts --ipc --mount sh -c 'echo $$ >/run/rig/{host}/born; exec sleep infinity' \
    >/dev/null 2>&1 &
cat /run/rig/{host}/born >/run/rig/{host}/pid
ip link add {host} type veth peer name eth0 netns "$(cat /run/rig/{host}/pid)"
ip link set {host} master switch
"""
BOOT = """
echo {host} >/proc/sys/kernel/hostname || hostname {host}
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /run/host
mkdir {home} {tmpdir}
ip link set lo up
ip address add {address}/24 dev eth0
ip link set eth0 up
"""
# The second limit is for a process that outlives the command and keeps its output open.
LIMITED = 'timeout -k 5 "$1" bash -c "$2" 2>&1 | timeout $(($1 + 6)) cat'


@functools.cache
def why_unavailable():
    """None where a rig can be built."""
    if os.geteuid() != 0:
        return "only root can make hosts of namespaces"
    missing = [name for name in ("unshare", "nsenter", "ip", "tc") if not shutil.which(name)]
    if missing:
        return f"{', '.join(missing)} not found: run .ci/system_packages"
    try:
        with Rig():
            return None
    except RigError as error:
        return f"hosts cannot be made of namespaces here: {error}"


class RigError(Exception):
    pass


class Rig:
    def __init__(self, hosts=2):
        self.hosts = [f"n{number}" for number in range(1, hosts + 1)]
        self._started = []

    def __enter__(self):
        pipe = subprocess.PIPE
        self._unshare = subprocess.Popen(
            [*ISOLATE, "bash", "-ec", SWITCH], stdin=pipe, stdout=pipe, stderr=pipe, text=True
        )
        if self._unshare.stdout.readline() != "ready\n":
            raise RigError(self._unshare.communicate()[1].strip())
        try:
            self._root = Path(f"/proc/{self._unshare.pid}/root")
            for number, host in enumerate(self.hosts, 1):
                names = {"host": host, "address": f"{SUBNET}.{number}"}
                self._admin(PLUG_IN.format(**names))
                self._admin(BOOT.format(**names, home=HOME, tmpdir=TMPDIR), host)
                self.restore(host)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._unshare.communicate()
        for process in self._started:
            with process:  # closes its pipes
                process.kill()

    def start(self, host, command, cwd="/", environment=None, seconds=None):
        """Starts a shell command, or a list of words, for `jobs.finish` or `jobs.wait_for`."""
        seconds = seconds or jobs.TIMEOUT_SECONDS
        if not isinstance(command, str):
            command = f"exec {shlex.join(map(str, command))}"
        limited = ["bash", "-o", "pipefail", "-c", LIMITED, "bash", seconds, command]
        process = subprocess.Popen(
            self._inside([BIN / "on", host, "env", "--chdir", cwd, *limited]),
            env=host_environment() | (environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._started.append(process)
        return process

    def run(self, host, command, status=0, **options):
        """The command's output, once it has ended with `status`."""
        return jobs.finish(self.start(host, command, **options), status)

    def hide(self, host, folder):
        """From now on the host has an empty folder of its own in this one's place."""
        self._admin(f"mount -t tmpfs tmpfs {shlex.quote(str(folder))}", host)

    def path(self, host, path):
        """Where this process finds what the host sees at an absolute path."""
        pid = self._state(host, "pid").read_text().strip()
        return self._root / "proc" / pid / "root" / Path(path).relative_to("/")

    def throttle(self, rate):
        """Limits what each host sends, as in "100mbit". None lifts the limit."""
        queue = f"tbf rate {rate} burst 32kb latency 500ms" if rate else "pfifo"
        for host in self.hosts:
            self._admin(f"tc qdisc replace dev eth0 root {queue}", host)

    def cut(self, host):
        """Pulls the host's cable. Its processes run on."""
        self._state(host, "plugged").unlink(missing_ok=True)
        self._admin(f"ip link set {host} down")

    def restore(self, host):
        self._admin(f"ip link set {host} up")
        self._state(host, "plugged").touch()

    def tx_bytes(self, host):
        return int(self.path(host, "/sys/class/net/eth0/statistics/tx_bytes").read_text())

    def kill(self, host):
        """A power cut: the others are told nothing, and the host's own folders are gone."""
        self.cut(host)
        # The rig's /proc lists no process but the rig's.
        self._admin(f"""
            exec 3<"/proc/$(cat /run/rig/{host}/pid)/ns/net"
            for round in 1 2 3; do
                for process in /proc/[0-9]*; do
                    if [ $process/ns/net -ef /dev/fd/3 ]; then kill -9 ${{process##*/}} || :; fi
                done
            done
        """)

    def pin(self, host, core):
        """For what is started on the host from now on."""
        self._state(host, "cores").write_text(str(core))

    def _state(self, host, name):
        return self._root / "run/rig" / host / name

    def _inside(self, words):
        spaces = f"/proc/{self._unshare.pid}/ns"
        enter = [f"--pid={spaces}/pid_for_children", f"--mount={spaces}/mnt", f"--net={spaces}/net"]
        return ["nsenter", *enter, "--", *map(str, words)]

    def _admin(self, script, host=None):
        words = [*([BIN / "on", host] if host else []), "bash", "-ec", script]
        done = subprocess.run(self._inside(words), capture_output=True, text=True, timeout=60)
        if done.returncode:
            raise RigError(done.stderr.strip())


def host_environment():
    """A user's shell on a host. Like a real one, it reaches other hosts only if forwarded."""
    environment = jobs.job_environment(HOME=HOME, TMPDIR=TMPDIR)
    environment["PATH"] = f"{BIN}{os.pathsep}{environment['PATH']}"
    # Allowed to oversubscribe, Open MPI 5 puts every rank on the first host.
    dropped = ("OMPI_MCA_btl", "OMPI_MCA_rmaps", "PRTE_MCA_rmaps", "XDG_", "VIRTUAL_ENV", "SLURM_")
    return {name: value for name, value in environment.items() if not name.startswith(dropped)}
