"""Finding LAMMPS, and loading it. This runs before torch is imported, and must not import it."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import mmap
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mpi_train.errors import InputError

PREFIX_VARIABLE = "MPI_TRAIN_LAMMPS"
SYSTEM_PREFIXES = ("/usr/local", "/usr")
PACKAGES = ("lib*/python*/*-packages/lammps", "python/lammps")  # within a prefix
LIBRARY_FOLDERS = ("lib", "lib64", "lib/*-linux-gnu", "build", "src")
ADVICE = (
    "Install it with `micromamba install -c conda-forge 'lammps=*=cpu*mpi_openmpi*'` or `apt "
    f"install python3-lammps`, or set {PREFIX_VARIABLE} to the folder in which it is installed."
)


class Installation(NamedTuple):
    package: Path  # LAMMPS's Python module
    library: Path


def find_installation() -> Installation:
    """The one that the variable names, or else this Python's, or else the system's."""
    named = os.environ.get(PREFIX_VARIABLE)
    for package, prefix in _packages_in(Path(named).expanduser()) if named else _usual_packages():
        on_path = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":")]
        in_prefix = [folder for pattern in LIBRARY_FOLDERS for folder in prefix.glob(pattern)]
        for folder in (package, *in_prefix, *on_path):
            for library in (folder / "liblammps.so", folder / "liblammps.so.0"):
                if library.is_file() and (package / "core.py").is_file():
                    return Installation(package.resolve(), library.resolve())
    where = f"in {named} ({PREFIX_VARIABLE})" if named else "on this host"
    raise InputError(f"There is no LAMMPS with a Python module and liblammps.so {where}. {ADVICE}")


@functools.cache
def load_for_pair_style() -> str | None:
    """Loads LAMMPS into this process if it can have a pair style in Python. Otherwise, why not.

    The first call must come after MPI has started and before torch is imported: LAMMPS is to share
    our MPI, and may need a newer C++ library than the one that torch would load.
    """
    try:
        path = find_installation().library
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            # Looked up without loading it, since a second MPI in this process can break the first.
            if content.find(b"PyInit_mliap_unified_couple") < 0:
                return "it has no ML-IAP with Python"
        library = ctypes.CDLL(str(path), ctypes.RTLD_LOCAL)
        library.Py_GetVersion.restype = ctypes.c_char_p
        if not library.Py_GetVersion().decode().startswith("{}.{}.".format(*sys.version_info)):
            return "it is built for another version of Python"
        if _address_of_mpi(library) != _address_of_mpi(
            ctypes.CDLL(sys.modules["mpi4py.MPI"].__file__)
        ):
            return "it uses another MPI than mpi4py does"
    except (InputError, OSError, AttributeError) as error:
        return f"it cannot be loaded into this process: {error}"
    return None


@contextlib.contextmanager
def lammps_module(installation: Installation) -> Iterator[Any]:
    """The module looks for liblammps.so beside itself, so it is imported from a folder of links."""
    with tempfile.TemporaryDirectory(prefix="mpi_train-lammps-") as folder:
        package = Path(folder) / "lammps"
        package.mkdir()
        for path in installation.package.iterdir():
            if path.name != "liblammps.so":
                (package / path.name).symlink_to(path)
        (package / "liblammps.so").symlink_to(installation.library)
        # By its real path first, from which it finds the libraries that it needs.
        ctypes.CDLL(str(installation.library), ctypes.RTLD_LOCAL)
        sys.path.insert(0, folder)
        try:
            importlib.import_module("lammps.numpy_wrapper")  # which it would import later
            yield sys.modules["lammps"]
        finally:
            sys.path.remove(folder)


def flush_output() -> None:
    """LAMMPS's screen, log and dumps go through the buffers of the C library."""
    ctypes.CDLL(None).fflush(None)


def _packages_in(prefix: Path) -> Iterator[tuple[Path, Path]]:
    for pattern in PACKAGES:
        yield from ((package, prefix) for package in sorted(prefix.glob(pattern)))


def _usual_packages() -> Iterator[tuple[Path, Path]]:
    """Each with the prefix under which its library may be."""
    spec = importlib.util.find_spec("lammps")
    if spec and spec.origin:
        package = Path(spec.origin).resolve().parent
        yield from ((package, prefix) for prefix in list(package.parents)[1:4])
    for prefix in SYSTEM_PREFIXES:
        yield from _packages_in(Path(prefix))


def _address_of_mpi(library: ctypes.CDLL) -> int | None:
    return ctypes.cast(library.MPI_Init, ctypes.c_void_p).value
