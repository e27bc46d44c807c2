"""From the files, folders and globs that the user names to the sources that are read."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mpi_train.data.readers import abacus_files, cp2k_files, espresso_steps
from mpi_train.data.readers.abacus_files import LOG_NAME
from mpi_train.data.readers.deepmd import is_set, is_system, system_files
from mpi_train.data.readers.notes import ReadNotes
from mpi_train.data.readers.signatures import (
    CONVERSIONS,
    CP2K_FORCES,
    PICKLE_SUFFIXES,
    identify,
    labelled_format,
)
from mpi_train.data.readers.text import count_marks, plain_name
from mpi_train.errors import InputError

XYZ_SUFFIXES = (".xyz", ".extxyz", ".exyz")
DATA_SUFFIXES = (*XYZ_SUFFIXES, ".traj", ".db", ".aselmdb")
_MAYBE_DATA = re.compile(
    r"\.(?:xyz|extxyz|traj)\.|\.(?:cif|cfg|xsf|castep|geom|pwo|dump|lammpstrj|json|jsonl|npz|h5"
    r"|hdf5|lmdb|parquet|zip|tar|tgz|zst|pkl|pickle)$"
)
# VASP's names, with what users add to them, but not a script or a plot named after them.
_VASP_NAME = re.compile(r"(.*?)(?:outcar(.*)|vasprun(.*)\.xml(.*))")
_NOT_OUTPUT = (".py", ".sh", ".png", ".pdf", ".md", ".log", ".json", ".csv", ".zip", ".tar")
_UNKNOWN_REASON = "a folder gives only files that are seen to have DFT labels; name the rest"
# With the name of its folder: what every run of ABACUS or pw.x writes.
_ROUTINE = re.compile(r"OUT\..*/stru\w*\.cif|.*/(?:time|abacus)\.json|.*\.save/.*\.hdf5")
# What each ionic step writes once: its end, and its stress.
_OUTCAR_MARKS = (b"free  energy   TOTEN", b"  in kB")
_XML_MARKS = (b"</calculation>", b'<varray name="stress"')
_SAME_RUN_REASON = "the vasprun.xml beside it has as many steps, with more digits"
_SHORTER_REASON = "it is cut off, or the OUTCAR beside it has more steps or stresses"


@dataclass
class _Search:
    named: set[Path] = field(default_factory=set)
    passed_over: dict[Path, str] = field(default_factory=dict)  # with the reason
    unread: dict[Path, str] = field(default_factory=dict)  # with labels, in this format
    cp2k_runs: dict[Path, list[Path]] = field(default_factory=dict)  # of its tables of forces


def find_sources(patterns: Sequence[str], notes: ReadNotes | None = None) -> list[Path]:
    """The data sources that files, folders and globs name, in a repeatable order."""
    sources: dict[Path, Path] = {}  # by real path, so that each is read once
    search = _Search()
    named, passed_over = search.named, search.passed_over
    for pattern in patterns:
        try:
            found = [s for path in _expand(str(pattern), search) for s in _runs_of(path, search)]
        except OSError as error:
            problem = f"{error.filename or pattern}: cannot be read ({error.strerror})."
            raise InputError(f"{problem} Check the path and its permissions.") from None
        if not found:
            hints = [*_summary(passed_over), *_unread_doubt(search.unread)]
            raise InputError(
                f"{pattern}: no data found. Name files with structures, such as extended XYZ or"
                f" the output of a DFT code. {' '.join(hints)}".strip()
            )
        for source in found:
            sources.setdefault(source.resolve(), source)

    xml_of = {vasp_run_of(path): path for path in sources.values() if "vasprun" in plain_name(path)}
    for real, path in list(sources.items()):
        is_outcar = path not in named and "vasprun" not in plain_name(path)
        if is_set(path) and real.parent in sources:
            del sources[real]
        elif is_outcar and (run := vasp_run_of(path)) and (xml := xml_of.get(run)):
            if _xml_replaces_outcar(xml, path):
                passed_over[sources.pop(real)] = _SAME_RUN_REASON
            elif xml not in named and xml.resolve() in sources:
                passed_over[sources.pop(xml.resolve())] = _SHORTER_REASON
    if notes is not None:
        _note_the_rest(search, sources, notes)
    found = list(sources.values())
    # An ML_AB repeats steps of the other files, which also have their settings.
    return sorted(found, key=is_mlab) if any(map(vasp_run_of, found)) else found


def files_of(source: Path) -> list[Path]:
    """Every file whose content decides what `source` reads as."""
    files = main_files(source)
    if LOG_NAME.fullmatch(source.name):
        files += abacus_files.copies_of_input(source)
    elif not source.is_dir():
        files += [*cp2k_files.consulted_files(source), *espresso_steps.input_of(source)]
    return list(dict.fromkeys(files))


def main_files(source: Path) -> list[Path]:
    """Those by whose digest a run knows its data. So a reader that consults more adds none."""
    if source.is_dir():
        return system_files(source)
    if LOG_NAME.fullmatch(source.name):
        return abacus_files.abacus_files(source)
    if cp2k_files.content_of(source) == "pos":
        return [source, *cp2k_files.companions_of(source).paths()]
    return [source]


def is_mlab(path: Path) -> bool:
    return "ml_ab" in path.name.lower()


def _runs_of(path: Path, search: _Search) -> list[Path]:
    """The sources that stand for a file: CP2K's positions do for the rest of their run."""
    if cp2k_files.content_of(path):
        return [cp2k_files.sibling(path, "pos") or path]
    if not vasp_run_of(path) and cp2k_files.is_force_table(path):
        if (family := cp2k_files.table_family(path)) not in search.cp2k_runs:
            outputs = cp2k_files.outputs_of(path)
            search.cp2k_runs[family] = [run for p in outputs for run in _runs_of(p, search)]
        return search.cp2k_runs[family] or [path]
    is_other = path.is_dir() or plain_name(path).endswith(DATA_SUFFIXES) or vasp_run_of(path)
    if not is_other and identify(path) == "cp2k-out":
        return cp2k_files.trajectories_of(path) or [path]
    return [path]


def _note_the_rest(search: _Search, sources: dict[Path, Path], notes: ReadNotes) -> None:
    rest = {path: why for path, why in search.passed_over.items() if path.resolve() not in sources}
    is_routine = {path: why in (_SAME_RUN_REASON, _SHORTER_REASON) for path, why in rest.items()}
    notes.remarks += _summary({path: why for path, why in rest.items() if is_routine[path]})
    notes.warnings += _summary({path: why for path, why in rest.items() if not is_routine[path]})
    folders = {real.parent for real in sources}
    unread = {
        path: kind
        for path, kind in search.unread.items()
        if path.resolve() not in sources
        and not (path.name == "vaspout.h5" and path.resolve().parent in folders)
    }
    if unread:
        notes.doubts["unread_files"] = _unread_doubt(unread)


def _unread_doubt(unread: dict[Path, str]) -> list[str]:
    """The cause and the mend."""
    for path, kind in unread.items():
        more = f" So are {len(unread) - 1} more files." * (len(unread) > 1)
        cause = f"{path} is {kind}, which has labels but is not read.{more}"
        return [cause, f"{CONVERSIONS[kind]} Then move it out of the folder."]
    return []


def vasp_run_of(path: Path) -> tuple[str, str] | None:
    """What the OUTCAR and vasprun.xml of one run share: their folder and the rest of their name."""
    name = plain_name(path)
    match = _VASP_NAME.fullmatch(name)
    if not match or name.endswith(_NOT_OUTPUT + DATA_SUFFIXES + PICKLE_SUFFIXES):
        return None
    rest = "".join(filter(None, match.groups()))
    return os.path.realpath(path.parent), re.sub(r"[._-]+", ".", rest).strip(".")


def _xml_replaces_outcar(xml: Path, outcar: Path) -> bool:
    """Only if it is whole and has every step and stress. Either file may be stale or cut off."""
    *in_xml, endings = count_marks(xml, (*_XML_MARKS, b"</modeling>"))
    pairs = zip(in_xml, count_marks(outcar, _OUTCAR_MARKS), strict=True)
    return endings > 0 and all(ours >= theirs for ours, theirs in pairs)


def _expand(pattern: str, search: _Search) -> Iterator[Path]:
    expanded = os.path.expanduser(pattern)  # noqa: PTH111 (Path's raises for an unknown user)
    visited: set[Path] = set()
    if pattern and Path(expanded).exists():
        path = _system_around(Path(expanded))
        if path.is_dir():
            yield from _walk(path, visited, search)
        elif path.is_file():
            search.named.add(path)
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
    for path in sorted((_system_around(Path(match)) for match in matches), key=natural_order):
        if path.is_dir():
            yield from _walk(path, visited, search)
        elif _is_wanted(path, take_all, search):
            yield path


def _system_around(path: Path) -> Path:
    """The DeePMD system or set that a file is a part of, as after `system/*`; else `path`."""
    describes_system = path.suffix == ".raw" or path.name == "nopbc"
    if (describes_system and is_system(path.parent)) or is_set(path.parent):
        return path.parent
    return path


def _walk(folder: Path, visited: set[Path], search: _Search) -> Iterator[Path]:
    if folder.resolve() in visited:  # a link may lead back up
        return
    visited.add(folder.resolve())
    if is_system(folder) or is_set(folder):
        yield folder
    for path in sorted(folder.iterdir(), key=natural_order):
        if path.name.startswith(".") or is_set(path):
            continue
        if path.is_dir():
            yield from _walk(path, visited, search)
        elif _is_wanted(path, False, search):
            yield path


def _is_wanted(path: Path, take_all: bool, search: _Search) -> bool:
    name = plain_name(path)
    if take_all or name.endswith(DATA_SUFFIXES) or vasp_run_of(path):
        if not path.is_file():
            raise InputError(f"{path}: a broken link, or not a regular file. Mend or remove it.")
        return True
    if LOG_NAME.fullmatch(path.name):
        return True
    if kind := labelled_format(path):
        if kind not in CONVERSIONS or (kind == CP2K_FORCES and cp2k_files.outputs_of(path)):
            return True
        search.unread[path] = kind
    elif _MAYBE_DATA.search(name) and not _ROUTINE.fullmatch(f"{path.parent.name}/{name}"):
        search.passed_over[path] = _UNKNOWN_REASON
    return False


def natural_order(path: Path) -> tuple[list[str], str]:
    """Puts run_2 before run_10, in any locale."""
    return [re.sub(r"[0-9]+", lambda m: m[0].zfill(20), part) for part in path.parts], str(path)


def _summary(passed_over: dict[Path, str]) -> list[str]:
    messages = []
    for reason in dict.fromkeys(passed_over.values()):
        paths = [str(path) for path, why in passed_over.items() if why == reason]
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        messages.append(f"Passed over {', '.join(paths[:3])}{more}: {reason}.")
    return messages
