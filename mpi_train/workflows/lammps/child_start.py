"""The program of `child.py`. Its arguments are the connection's descriptor and lmp's flags."""

import contextlib
import ctypes
import signal
import sys
from multiprocessing.connection import Connection

from mpi_train.workflows.lammps.installation import find_installation, lammps_module

PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def main() -> None:
    if sys.platform == "linux":  # a killed parent must leave no simulation behind
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports a Ctrl-C
    sys.modules["mpi4py"] = None  # type: ignore[assignment]  # LAMMPS's module would load it
    with lammps_module(find_installation()) as module:
        lammps = module.lammps(cmdargs=sys.argv[2:])
    # Only now, since NumPy may load an older C++ library than LAMMPS needs.
    from mpi_train.workflows.lammps.child import CLOSED, Child

    with contextlib.suppress(*CLOSED):
        Child(Connection(int(sys.argv[1])), lammps).serve()
    # Not `finalize`, which in newer releases also ends the Python that is running this.
    lammps.close()
    lammps.lib.lammps_mpi_finalize()


if __name__ == "__main__":
    main()
