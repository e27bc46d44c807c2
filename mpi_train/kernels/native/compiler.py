"""Compiling the kernels for this processor, once, into a cache that ranks and hosts may share."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from mpi_train.console import logger
from mpi_train.devices.device import cpu_features
from mpi_train.errors import RunError
from mpi_train.files import write_whole

SOURCE = Path(__file__).parent / "source"
# No -ffast-math: the rounding tricks in the source rely on the order of additions.
FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC", "-fno-exceptions", "-fno-math-errno")
TIME_LIMIT = 300  # seconds for one compilation
# What compilers and linkers name when they lack OpenMP.
OPENMP_MISSING = re.compile(r"fopenmp|omp\.h|\b(lib|l)[gi]?omp\b")


class NativeUnavailableError(Exception):
    """The message says why the compiled kernels cannot be used."""


class NoOpenMpError(NativeUnavailableError):
    """The compiler said so. One that was interrupted, or ran out of memory, has not."""


@functools.cache
def load_library(extra_flags: tuple[str, ...] = ()) -> ctypes.CDLL:
    """`extra_flags` come last, so they can name another instruction set."""
    try:
        return _load_or_build(("-fopenmp", *extra_flags))
    except NoOpenMpError as error:
        # Cached under another name, so that each start asks for OpenMP again.
        logger.warning(f"Without OpenMP, the kernels use one thread a rank: {error}")
        return _load_or_build(extra_flags)


def _load_or_build(extra_flags: tuple[str, ...]) -> ctypes.CDLL:
    name = f"kernels-{_fingerprint(extra_flags)}.so"
    folder = cache_folder()
    if folder is not None and (library := _load_cached(folder / name)):
        return library
    try:
        with tempfile.TemporaryDirectory(prefix="mpi_train-") as private:
            built = Path(private) / name
            _compile(built, extra_flags)
            # One of the two folders may be full, read-only, or mounted without execution.
            if (
                folder is not None
                and _store(built, folder)
                and (library := _load_cached(folder / name))
            ):
                return library
            return ctypes.CDLL(str(built))
    except (OSError, subprocess.SubprocessError) as error:
        raise NativeUnavailableError(str(error)) from None


def _fingerprint(extra_flags: tuple[str, ...]) -> str:
    """Of all that decides whether a library suits this host. Using one needs no compiler."""
    host = (platform.system(), platform.machine(), platform.libc_ver(), sorted(cpu_features()))
    sources = [path.read_bytes() for path in sorted(SOURCE.iterdir()) if path.is_file()]
    settings = (host, FLAGS, extra_flags, os.environ.get("CXX"), sources)
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:20]


def cache_folder() -> Path | None:
    with contextlib.suppress(RuntimeError):  # a user without a home folder
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mpi_train"
    return None


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _store(built: Path, folder: Path) -> bool:
    """Ranks that compile at once write the same bytes, and each puts a whole file in place."""
    content = built.read_bytes()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # A folder of its own, as ranks on two hosts can have the same process number.
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            write_whole(Path(staging) / built.name, content + _checksum(content))
            (Path(staging) / built.name).replace(folder / built.name)
    except (OSError, RunError):
        return False
    return True


def _load_cached(path: Path) -> ctypes.CDLL | None:
    """The loader would crash on a file that was cut off, so the file ends in its checksum."""
    with contextlib.suppress(OSError):
        content, size = path.read_bytes(), len(_checksum(b""))
        if content[-size:] == _checksum(content[:-size]):
            return ctypes.CDLL(str(path))
    return None


def _compile(output: Path, extra_flags: tuple[str, ...]) -> None:
    compiler = _find_compiler()
    logger.info("Compiling the fused CPU kernels. This takes a few seconds, once.")
    this_processor = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    command = [*compiler, *FLAGS, this_processor, *extra_flags]
    result = subprocess.run(
        [*command, str(SOURCE / "library.cpp"), "-o", str(output)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIME_LIMIT,
        check=False,
    )
    if result.returncode == 0:
        return
    lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
    reason = next((line for line in lines if "error" in line), lines[-1])
    lacks_openmp = "-fopenmp" in extra_flags and OPENMP_MISSING.search(result.stderr)
    failure = NoOpenMpError if lacks_openmp else NativeUnavailableError
    raise failure(f"{compiler[0]} failed ({reason.strip()})")


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise NativeUnavailableError("no C++ compiler was found (install g++, or set CXX)")
