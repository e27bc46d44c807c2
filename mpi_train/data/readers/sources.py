"""From the files, folders and globs that the user names to the sources that are read."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mpi_train.data.readers.deepmd import is_set, is_system, system_files
from mpi_train.data.readers.notes import ReadNotes
from mpi_train.data.readers.text import plain_name
from mpi_train.data.readers.vasp_pairs import xml_replaces_outcar
from mpi_train.errors import InputError

XYZ_SUFFIXES = (".xyz", ".extxyz", ".exyz")
PICKLE_SUFFIXES = (".pkl", ".pickle")
_DATA_SUFFIXES = (*XYZ_SUFFIXES, ".traj", ".db", ".aselmdb")
_MAYBE_DATA = re.compile(
    r"\.(?:xyz|extxyz|traj)\.|\.(?:cif|cfg|xsf|castep|geom|pwo|dump|lammpstrj|json|jsonl|npz|h5"
    r"|hdf5|lmdb|parquet|zip|tar|tgz|zst)$"
)
# VASP's names, with what users add to them, but not a script or a plot named after them.
_VASP_NAME = re.compile(r"(.*?)(?:outcar(.*)|vasprun(.*)\.xml(.*))")
_NOT_OUTPUT = (".py", ".sh", ".png", ".pdf", ".md", ".log", ".json", ".csv", ".zip", ".tar")
_PICKLE_REASON = "a pickle can run code, so it is read only when named outright"
_UNKNOWN_REASON = "a folder gives only extended XYZ, traj, db, VASP and DeePMD data; name the rest"
_SAME_RUN_REASON = "the vasprun.xml beside it has as many steps, with more digits"
_SHORTER_REASON = "it is cut off, or the OUTCAR beside it has more steps or stresses"


def find_sources(patterns: Sequence[str], notes: ReadNotes | None = None) -> list[Path]:
    """The data sources that files, folders and globs name, in a repeatable order."""
    sources: dict[Path, Path] = {}  # by real path, so that each is read once
    named: set[Path] = set()
    passed_over: dict[Path, str] = {}  # with the reason
    for pattern in patterns:
        try:
            found = list(_expand(str(pattern), named, passed_over))
        except OSError as error:
            problem = f"{error.filename or pattern}: cannot be read ({error.strerror})."
            raise InputError(f"{problem} Check the path and its permissions.") from None
        if not found:
            raise InputError(
                f"{pattern}: no data found. Name extended XYZ, traj, db, OUTCAR or vasprun.xml"
                f" files, or DeePMD systems. {' '.join(_summary(passed_over))}".strip()
            )
        for source in found:
            sources.setdefault(source.resolve(), source)

    xml_of = {vasp_run_of(path): path for path in sources.values() if "vasprun" in plain_name(path)}
    for real, path in list(sources.items()):
        is_outcar = path not in named and "vasprun" not in plain_name(path)
        if is_set(path) and real.parent in sources:
            del sources[real]
        elif is_outcar and (run := vasp_run_of(path)) and (xml := xml_of.get(run)):
            if xml_replaces_outcar(xml, path):
                passed_over[sources.pop(real)] = _SAME_RUN_REASON
            elif xml not in named and xml.resolve() in sources:
                passed_over[sources.pop(xml.resolve())] = _SHORTER_REASON
    if notes is not None:
        unread = {path: why for path, why in passed_over.items() if path.resolve() not in sources}
        notes.warnings += _summary(unread)
    return list(sources.values())


def files_of(source: Path) -> list[Path]:
    """Every file whose content decides what `source` reads as."""
    return system_files(source) if source.is_dir() else [source]


def vasp_run_of(path: Path) -> tuple[str, str] | None:
    """What the OUTCAR and vasprun.xml of one run share: their folder and the rest of their name."""
    name = plain_name(path)
    match = _VASP_NAME.fullmatch(name)
    if not match or name.endswith(_NOT_OUTPUT + _DATA_SUFFIXES + PICKLE_SUFFIXES):
        return None
    rest = "".join(filter(None, match.groups()))
    return os.path.realpath(path.parent), re.sub(r"[._-]+", ".", rest).strip(".")


def _expand(pattern: str, named: set[Path], passed_over: dict[Path, str]) -> Iterator[Path]:
    expanded = os.path.expanduser(pattern)  # noqa: PTH111 (Path's raises for an unknown user)
    visited: set[Path] = set()
    if pattern and Path(expanded).exists():
        path = _system_around(Path(expanded))
        if path.is_dir():
            yield from _walk(path, visited, passed_over)
        elif path.is_file():
            named.add(path)
            yield path
        else:
            raise InputError(f"{pattern}: not a regular file. Save the data to a file first.")
        return
    matches = glob.glob(expanded, recursive=True)  # noqa: PTH207 (Path's takes no absolute glob)
    if not matches:
        raise InputError(
            f"{pattern}: no such file or folder, and nothing matches it. Check the path on rank"
            f" 0's host, where the working directory is {Path.cwd()}."
        )
    # `*.cif` asks for those files, whereas `*` is another way to name the folder.
    take_all = bool(Path(expanded).name.strip("*."))
    for path in sorted((_system_around(Path(match)) for match in matches), key=_natural):
        if path.is_dir():
            yield from _walk(path, visited, passed_over)
        elif _is_wanted(path, take_all, passed_over):
            yield path


def _system_around(path: Path) -> Path:
    """The DeePMD system or set that a file is a part of, as after `system/*`; else `path`."""
    describes_system = path.suffix == ".raw" or path.name == "nopbc"
    if (describes_system and is_system(path.parent)) or is_set(path.parent):
        return path.parent
    return path


def _walk(folder: Path, visited: set[Path], passed_over: dict[Path, str]) -> Iterator[Path]:
    if folder.resolve() in visited:  # a link may lead back up
        return
    visited.add(folder.resolve())
    if is_system(folder) or is_set(folder):
        yield folder
    for path in sorted(folder.iterdir(), key=_natural):
        if path.name.startswith(".") or is_set(path):
            continue
        if path.is_dir():
            yield from _walk(path, visited, passed_over)
        elif _is_wanted(path, False, passed_over):
            yield path


def _is_wanted(path: Path, take_all: bool, passed_over: dict[Path, str]) -> bool:
    name = plain_name(path)
    if name.endswith(PICKLE_SUFFIXES):
        passed_over[path] = _PICKLE_REASON
    elif take_all or name.endswith(_DATA_SUFFIXES) or vasp_run_of(path):
        if not path.is_file():
            raise InputError(f"{path}: a broken link, or not a regular file. Mend or remove it.")
        return True
    elif _MAYBE_DATA.search(name):
        passed_over[path] = _UNKNOWN_REASON
    return False


def _natural(path: Path) -> tuple[list[str], str]:
    """Puts run_2 before run_10, in any locale."""
    return [re.sub(r"[0-9]+", lambda m: m[0].zfill(20), part) for part in path.parts], str(path)


def _summary(passed_over: dict[Path, str]) -> list[str]:
    messages = []
    for reason in dict.fromkeys(passed_over.values()):
        paths = [str(path) for path, why in passed_over.items() if why == reason]
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        messages.append(f"Passed over {', '.join(paths[:3])}{more}: {reason}.")
    return messages
