"""Telling a source's format, and reading sources one after another."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mpi_train.config.reading import ReadOptions
from mpi_train.data.readers.abacus import LOG_NAME, read_abacus
from mpi_train.data.readers.ase_corrections import OPEN_UNITS, PICKLE
from mpi_train.data.readers.ase_files import ase_format, read_with_ase
from mpi_train.data.readers.castep import read_castep
from mpi_train.data.readers.cp2k_files import is_starting_structure
from mpi_train.data.readers.cp2k_output import read_cp2k_output
from mpi_train.data.readers.cp2k_trajectory import read_cp2k_trajectory
from mpi_train.data.readers.deepmd import read_deepmd, read_deepmd_hdf5
from mpi_train.data.readers.espresso_output import read_espresso_output
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.mlab import SeenSteps, read_mlab
from mpi_train.data.readers.mtp import read_mtp
from mpi_train.data.readers.notes import Fault, Needs, ReadNotes, Report, quoted
from mpi_train.data.readers.outcar import read_outcar
from mpi_train.data.readers.pymatgen_json import read_pymatgen_json
from mpi_train.data.readers.sanity import check_frame
from mpi_train.data.readers.signatures import CONVERSIONS, PICKLE_SUFFIXES, identify
from mpi_train.data.readers.sources import XYZ_SUFFIXES, is_mlab, vasp_run_of
from mpi_train.data.readers.text import check_expansion, first_text, plain_name
from mpi_train.data.readers.vasprun import read_vasprun
from mpi_train.data.readers.xyz import ATOM_COUNT, read_xyz
from mpi_train.errors import InputError
from mpi_train.records import Frame, Origin

_OWN_READERS = {
    "abacus": read_abacus,
    "castep-castep": read_castep,
    "cp2k-out": read_cp2k_output,
    "cp2k-xyz": read_cp2k_trajectory,
    "espresso-out": read_espresso_output,
    "extxyz": read_xyz,
    "hdf5": read_deepmd_hdf5,
    "ml-ab": read_mlab,
    "mtp": read_mtp,
    "pymatgen-json": read_pymatgen_json,
    "vasp-out": read_outcar,
    "vasp-xml": read_vasprun,
    "xyz": read_xyz,
}
_VASP_FORMATS = ("vasp-out", "vasp-xml", "ml-ab")
# Users' scripts write these. The rest come from DFT codes, whose unit of length is certain.
_CONVERTED = ("extxyz", "xyz", "deepmd", "hdf5", "mtp", "pymatgen-json", *OPEN_UNITS)
_REPEATED = "configuration that another VASP file has given already"
ALL_LABELS = Needs()


def read_frames(
    sources: Sequence[Path],
    options: ReadOptions,
    notes: ReadNotes,
    *,
    keep_extras: bool = False,
    require_keys: bool = True,
    needs: Needs = ALL_LABELS,
) -> Iterator[Frame]:
    """The frames of `sources` in order, one at a time. Bad input raises InputError.

    A doubt does not. It is put in `notes`, and the frame is read as if it were accepted.

    `keep_extras` fills each frame's `info` and `arrays`. With `require_keys`, a key that a flag
    names must be in at least one frame, which is known only after the last.
    """
    labeller = Labeller(options, Report(notes, options.skip_bad_frames, needs), keep_extras)
    seen = SeenSteps() if any(map(is_mlab, sources)) else None
    for source in sources:
        try:
            yield from _read_source(source, labeller, seen)
        except Fault as fault:
            labeller.report.reject(Origin(str(source), 0), fault)
        except OSError as error:
            problem = f"{error.filename or source}: cannot be read ({error.strerror or error})."
            raise InputError(f"{problem} Check the path and its permissions.") from None
    if sources:
        more = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
        labeller.finish(f"{sources[0]}{more}", require_keys)


def _read_source(source: Path, labeller: Labeller, seen: SeenSteps | None) -> Iterator[Frame]:
    kind = format_of(source)
    if kind == "deepmd":
        frames = read_deepmd(source, labeller)
    else:
        check_expansion(source, whole=kind not in _OWN_READERS)
        reader = _OWN_READERS.get(kind)
        frames = reader(source, labeller) if reader else read_with_ase(source, kind, labeller)
    for frame in frames:
        if seen and kind in _VASP_FORMATS and seen.is_repeated(frame) and kind == "ml-ab":
            labeller.report.leave_out(str(source), _REPEATED)
            continue
        had_labels = frame.has_labels
        check_frame(frame, labeller.report, may_be_in_bohr=kind in _CONVERTED)
        frame.is_left_out |= had_labels and not frame.has_labels
        is_refused = labeller.report.needs.labels and not (frame.has_labels or frame.is_left_out)
        if is_refused and kind == "extxyz" and is_starting_structure(source):
            frame.is_left_out = True  # it belongs in a CP2K run's folder
        yield frame


def format_of(path: Path) -> str:
    """Content decides where it can, as files get renamed."""
    if path.is_dir():
        return "deepmd"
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
    known = identify(path)
    if known in CONVERSIONS:
        raise Fault(None, f"the file is {known}, which is not read. {CONVERSIONS[known]}")
    if known != "cp2k-xyz" and (name.endswith(XYZ_SUFFIXES) or (counted and "=" in second)):
        return "extxyz"
    if LOG_NAME.fullmatch(path.name):
        return "abacus"
    if kind := known or ase_format(path):
        # ASE guesses RuNNer from the suffix alone, which LAMMPS's data files have too.
        if kind == "runnerdata" and " atom types" in start:
            return "lammps-data"
        is_other_json = kind == "json" and not known and '"numbers"' not in start
        return "pymatgen-json" if is_other_json else kind
    if name.endswith(".jsonl"):
        return "pymatgen-json"
    if counted:
        return "extxyz"
    if vasp_run_of(path) is not None:
        return "vasp-xml" if name.endswith(".xml") else "vasp-out"
    raise Fault(
        None,
        f"the format is not known; the file starts with {quoted(first[:60])}. Give it its usual"
        " suffix, such as .xyz, .traj or .db, or convert it to extended XYZ.",
    )
