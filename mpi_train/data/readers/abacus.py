"""ABACUS runs, read by dpdata. The log in OUT.* stands for the run."""

import contextlib
import io
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mpi_train.data import limits
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import Fault, missing_extra, quoted
from mpi_train.data.readers.text import count_marks, first_text
from mpi_train.data.readers.values import check_atom_count, element_of_kind, floats_of, volume_of
from mpi_train.records import Frame, Origin

LOG_NAME = re.compile(r"running_([\w-]+)\.log")
_FORMATS = {"scf": "scf", "md": "md", "relax": "relax", "cell-relax": "relax"}
_KEYS = {"energy": "final etot", "forces": "TOTAL-FORCE", "stress": "TOTAL-STRESS"}
_OLD_MARK, _NEW_MARK = b"!! convergence has not been achieved", b"!!SCF IS NOT CONVERGED!!"
_UNCONVERGED = (b"convergence has not been achieved", b"convergence has NOT been", _NEW_MARK)
_SETTINGS = {"dft_functional": "default", "vdw_method": "none", "basis_type": "pw", "lspinorb": "0"}


def abacus_files(log: Path) -> list[Path]:
    run = _run_of(log)
    structure = run / _parameters(run).get("stru_file", ["STRU"])[0]
    paths = [log, run / "INPUT", structure, log.with_name("MD_dump")]
    return [path for path in paths + sorted(log.parent.glob("STRU_ION*_D")) if path.is_file()]


def read_abacus(log: Path, labeller: Labeller) -> Iterator[Frame]:
    name, report, match = str(log), labeller.report, LOG_NAME.fullmatch(log.name)
    if match and match[1] not in _FORMATS:
        return report.leave_out(name, f"non-self-consistent ABACUS run (calculation {match[1]})")
    parameters = _parameters(_run_of(log))
    data = _load(log, match[1] if match else "", parameters)
    if unconverged := sum(count_marks(log, _UNCONVERGED)):
        report.leave_out(name, "ABACUS step whose SCF loop did not converge", unconverged)
    if not len(data["energies"]):
        if unconverged:
            return
        raise Fault("no ionic step", "the ABACUS run has no energy. Check that it has finished.")
    check_atom_count(len(data["atom_types"]))
    elements = np.array([element_of_kind(kind, "STRU") for kind in data["atom_names"]])
    level = {key: parameters.get(key, [usual])[0] for key, usual in _SETTINGS.items()}
    is_hubbard = parameters.get("dft_plus_u", ["0"])[0].lower() not in ("0", "false", "f")
    hubbard = parameters.get("hubbard_u", []) if is_hubbard else []
    for index, (kind, file) in enumerate(
        zip(data["atom_names"], data.get("pp_files", []), strict=False)
    ):
        level[f"the pseudopotential of {kind}"] = Path(file).name
        level[f"the hubbard_u of {kind}"] = re.sub(r"\.0*$", "", [*hubbard[index:], "0"][0])
    for index in range(len(data["energies"])):
        origin = Origin(name, index)
        try:
            frame = _frame(data, elements[data["atom_types"]], origin, labeller)
        except Fault as fault:
            report.reject(origin, fault)
            continue
        labeller.label_fixed(frame, _KEYS)
        labeller.levels.assign(frame, level)
        for key in ("nelec", "nelec_delta", "nupdown"):
            with contextlib.suppress(ValueError):
                labeller.levels.note_state(frame, key, float(parameters.get(key, ["0"])[0]))
        yield frame


def _run_of(log: Path) -> Path:
    return log.resolve().parent.parent


def _parameters(run: Path) -> dict[str, list[str]]:
    text = first_text(run / "INPUT") if (run / "INPUT").is_file() else ""
    rows = (line.partition("#")[0].split() for line in text.splitlines())
    return {row[0].lower(): row[1:] for row in rows if len(row) > 1}


def _load(log: Path, calculation: str, parameters: dict[str, list[str]]) -> dict[str, Any]:
    suffix = parameters.get("suffix", ["ABACUS"])[0]
    asked = parameters.get("calculation", ["scf"])[0]
    # A band structure's INPUT often replaces that of the SCF run before it.
    is_of_input = calculation == {"nscf": "scf"}.get(asked, asked)
    if not (parameters and is_of_input and log.resolve().parent.name == f"OUT.{suffix}"):
        raise Fault(
            "incomplete run",
            "an ABACUS log is read as OUT.SUFFIX/running_CALCULATION.log, with the INPUT and STRU"
            " of its own run in the folder above. Restore them, or convert it to extended XYZ.",
        )
    if sum(path.stat().st_size for path in abacus_files(log)) > limits.MAX_WHOLE_FILE:
        limit = limits.MAX_WHOLE_FILE // limits.MIB
        problem = f"the ABACUS run is larger than the limit of {limit} MiB."
        raise Fault(None, f"{problem} Convert it to deepmd/npy with dpdata.")
    try:
        from dpdata.format import Format
    except ImportError:
        raise missing_extra("An ABACUS run", "dpdata", "abacus") from None
    reader = Format.get_formats()[f"abacus/{_FORMATS[calculation]}"]()
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")  # what they say is counted here
            with _run_for_dpdata(log) as run:
                return reader.from_labeled_system(str(run))
    except Exception as error:  # dpdata has no error type of its own
        problem = f"dpdata cannot read this ABACUS run ({type(error).__name__}: {quoted(error)})."
        raise Fault("unreadable run", f"{problem} Check that it has finished.") from None


@contextlib.contextmanager
def _run_for_dpdata(log: Path) -> Iterator[Path]:
    """dpdata knows only the old mark of a failed MD step, and would shift the later energies."""
    if log.name != "running_md.log" or not any(count_marks(log, (_NEW_MARK,))):
        yield _run_of(log)
        return
    output = log.resolve().parent
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder)
        for path in set(output.parent.iterdir()) - {output}:
            (run / path.name).symlink_to(path)
        (run / output.name).mkdir()
        (run / output.name / "MD_dump").symlink_to(output / "MD_dump")
        (run / output.name / log.name).write_bytes(log.read_bytes().replace(_NEW_MARK, _OLD_MARK))
        yield run


def _frame(data: dict[str, Any], numbers: Any, origin: Origin, labeller: Labeller) -> Frame:
    index, report = origin.frame, labeller.report
    cell = floats_of(data["cells"][index], "the cell")
    positions = floats_of(data["coords"][index], "the positions")
    frame = Frame(numbers, positions, cell, np.ones(3, dtype=bool), origin)
    with report.reading(frame, "energy"):
        frame.energy = float(floats_of(data["energies"][index], "the energy"))
    if index < len(data.get("forces", ())):
        with report.reading(frame, "forces"):
            frame.forces = floats_of(data["forces"][index], "the forces")
            if frame.forces.shape != positions.shape:
                raise Fault(
                    "incomplete step", "ABACUS's forces do not fit STRU. Restore that file."
                )
    if index < len(data.get("virials", ())) and (volume := volume_of(cell)):
        with report.reading(frame, "stress"):
            virial = floats_of(data["virials"][index], "the stress")
            frame.stress = -(virial + virial.T) / (2 * volume)
        if np.linalg.det(cell) < 0:
            report.drop(frame, "stress", "whose sign dpdata may turn in a left-handed cell")
    return frame


def added_files(source: Path) -> list[Path]:
    """The files that decide what `source` reads as, beyond those that release 0.2 looked at."""
    return []
