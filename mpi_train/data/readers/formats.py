"""Telling a source's format, and reading sources one after another."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mpi_train.config.reading import ReadOptions
from mpi_train.data.readers.ase_files import PICKLE, ase_format, read_with_ase
from mpi_train.data.readers.deepmd import read_deepmd
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import Fault, ReadNotes, Report, quoted
from mpi_train.data.readers.outcar import read_outcar
from mpi_train.data.readers.sources import PICKLE_SUFFIXES, XYZ_SUFFIXES, vasp_run_of
from mpi_train.data.readers.text import check_expansion, first_text, plain_name
from mpi_train.data.readers.vasprun import read_vasprun
from mpi_train.data.readers.xyz import ATOM_COUNT, read_xyz
from mpi_train.errors import InputError
from mpi_train.records import Frame, Origin

_OWN_READERS = {
    "extxyz": read_xyz,
    "xyz": read_xyz,
    "vasp-out": read_outcar,
    "vasp-xml": read_vasprun,
}


def read_frames(
    sources: Sequence[Path],
    options: ReadOptions,
    notes: ReadNotes,
    *,
    keep_extras: bool = False,
    require_keys: bool = True,
) -> Iterator[Frame]:
    """The frames of `sources` in order, one at a time. Bad input raises InputError.

    `keep_extras` fills each frame's `info` and `arrays`. With `require_keys`, a key that a flag
    names must be in at least one frame, which is known only after the last.
    """
    labeller = Labeller(options, Report(notes, options.skip_bad_frames), keep_extras)
    for source in sources:
        try:
            yield from _read_source(source, labeller)
        except Fault as fault:
            labeller.report.reject(Origin(str(source), 0), fault)
        except OSError as error:
            problem = f"{error.filename or source}: cannot be read ({error.strerror or error})."
            raise InputError(f"{problem} Check the path and its permissions.") from None
    if sources:
        more = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
        labeller.finish(f"{sources[0]}{more}", require_keys)


def _read_source(source: Path, labeller: Labeller) -> Iterator[Frame]:
    if source.is_dir():
        return read_deepmd(source, labeller)
    kind = _format_of(source)
    check_expansion(source, whole=kind not in _OWN_READERS)
    if kind in _OWN_READERS:
        return _OWN_READERS[kind](source, labeller)
    return read_with_ase(source, kind, labeller)


def _format_of(path: Path) -> str:
    """ASE's name for the format. Content decides for our own readers, as files get renamed."""
    name, start = plain_name(path), first_text(path).lstrip()
    if not path.stat().st_size:
        raise Fault("empty file", "the file is empty. Copy it again, or remove it from the data.")
    if start.startswith("version https://git-lfs"):
        raise Fault(None, "the file is a Git LFS pointer. Fetch its data with `git lfs pull`.")
    if name.endswith(PICKLE_SUFFIXES):
        return PICKLE
    if start.startswith("vasp."):
        return "vasp-out"
    if "<modeling>" in start[:200]:
        return "vasp-xml"
    first, second, *_ = [*start.splitlines(), "", ""]
    counted = ATOM_COUNT.fullmatch(first.strip())
    if name.endswith(XYZ_SUFFIXES) or (counted and "=" in second):
        return "extxyz"
    if kind := ase_format(path):
        return kind
    if counted:
        return "extxyz"
    if vasp_run_of(path) is not None:
        return "vasp-xml" if name.endswith(".xml") else "vasp-out"
    raise Fault(
        None,
        f"the format is not known; the file starts with {quoted(first[:60])}. Give it its usual"
        " suffix, such as .xyz, .traj or .db, or convert it to extended XYZ.",
    )
