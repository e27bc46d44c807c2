"""The program of `child.py`. Its arguments are the connection's descriptor and lmp's flags."""

import ctypes
import signal
import sys
from multiprocessing.connection import Connection

from mpi_train.lammps.installation import find_installation, lammps_module

PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def main() -> None:
    if sys.platform == "linux":  # a killed parent must leave no simulation behind
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
    sys.modules["mpi4py"] = None  # type: ignore[assignment]  # LAMMPS's module would load it
    with lammps_module(find_installation()) as module:
        lammps = module.lammps(cmdargs=sys.argv[2:])
    # Only now, since NumPy may load an older C++ library than LAMMPS needs.
    from mpi_train.lammps.child import Child

    Child(Connection(int(sys.argv[1])), lammps).serve()
    lammps.finalize()


if __name__ == "__main__":
    main()
