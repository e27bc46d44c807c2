"""How readers report: faults that stop a frame, and notes on what was used or left out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from mpi_train.errors import InputError
from mpi_train.records import LABELS, Frame, Origin

_MAX_WARNINGS = 100
CUT_OFF = "cut off"
ENDS_EARLY = "The run was stopped or is still going, or the file is cut off."


class Needs(NamedTuple):
    """What the job takes from the data. A label that it does not need cannot refuse it."""

    labels: tuple[str, ...] = LABELS
    accept: tuple[str, ...] = ()  # doubts despite which a label that is not needed is kept


@dataclass
class ReadNotes:
    """What the readers saw beside the frames. Plain JSON types, so that a store can keep it."""

    label_keys: dict[str, dict[str, int]] = field(default_factory=dict)  # label: key: frames
    left_out: dict[str, int] = field(default_factory=dict)  # file and reason: count
    warnings: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # routine, so only for the log
    # The first of each name of --accept: its cause and its mend. The job decides on them.
    doubts: dict[str, list[str]] = field(default_factory=dict)
    levels: list[dict[str, list[str]]] = field(default_factory=list)  # setting: value and file


class Fault(Exception):
    """Bad input, raised where the file and frame are not known. `Report.reject` adds them."""

    def __init__(self, reason: str | None, message: str, line: int = 0) -> None:
        super().__init__(message)
        # A few words to count skipped frames by. None where skipping would hide a wrong setting.
        self.reason = reason
        self.line = line


class Report:
    """Fills the notes of one pass over the data, and decides what becomes of a bad frame."""

    def __init__(self, notes: ReadNotes, skip_bad_frames: bool, needs: Needs) -> None:
        self.notes = notes
        self.needs = needs
        self._skip = skip_bad_frames
        self._topics: set[str] = set()

    def count_key(self, label: str, key: str) -> None:
        counts = self.notes.label_keys.setdefault(label, {})
        counts[key] = counts.get(key, 0) + 1

    def leave_out(self, path: str, reason: str, count: int = 1) -> None:
        entry = f"{path}: {reason}"
        self.notes.left_out[entry] = self.notes.left_out.get(entry, 0) + count

    def warn(self, place: object, message: str, topic: str = "") -> None:
        """Warn at the first place where a message, or its topic, comes up."""
        topic = topic or message
        if topic not in self._topics and len(self._topics) < _MAX_WARNINGS:
            self._topics.add(topic)
            self.notes.warnings.append(f"{place}: {message}")

    def discard(self, frame: Frame, reason: str) -> None:
        """None of the frame's labels is one. Its structure can still be predicted."""
        frame.energy = frame.forces = frame.stress = None
        frame.is_left_out = True
        frame.remarks += (f"left out as no label: {reason}",)
        self.leave_out(
            frame.origin.path, reason if self.needs.labels else f"only the labels: {reason}"
        )

    def drop(self, frame: Frame, label: str, reason: str) -> None:
        setattr(frame, label, None)
        frame.remarks += (f"left out: only the {label}, {reason}",)
        self.leave_out(frame.origin.path, f"only the {label}, {reason}")

    def reading(self, frame: Frame, label: str, is_needed: bool = True) -> "_Reading":
        """A context in which a fault costs only the label, where the job can do without it."""
        return _Reading(self, frame, label, is_needed and label in self.needs.labels)

    def doubt(self, name: str, place: object, cause: str, mend: str) -> None:
        self.notes.doubts.setdefault(name, [f"{place}: {cause}", mend])

    def doubt_training(self, name: str, place: object, cause: str, mend: str) -> None:
        """For what would harm a fit, but leaves a prediction possible."""
        if self.needs.labels:
            self.doubt(name, place, cause, mend)
        else:
            self.warn(place, f"{cause} {mend}", topic=name)

    def doubt_label(self, frame: Frame, label: str, name: str, cause: str, mend: str) -> None:
        if label in self.needs.labels or name in self.needs.accept:
            self.doubt(name, frame.origin, cause, mend)
        else:
            self.drop_doubtful(frame, label, f"{cause} {mend}", name.replace("_", " "))

    def drop_doubtful(self, frame: Frame, label: str, message: str, reason: str) -> None:
        self.drop(frame, label, f"for a doubt ({reason})")
        self.warn(frame.origin, f"the {label} label is dropped: {message}", f"{label} {reason}")

    @contextmanager
    def rejecting(self, origin: Origin) -> Iterator[None]:
        """A context in which a fault costs the frame."""
        try:
            yield
        except Fault as fault:
            self.reject(origin, fault)

    def reject(self, origin: Origin, fault: Fault) -> None:
        """Raise the fault as the user should see it, or count the frame if asked to skip it."""
        place = origin._replace(line=fault.line or origin.line)
        if fault.reason is None:
            raise InputError(f"{place}: {fault}") from None
        if not self._skip:
            raise InputError(f"{place}: {fault} --skip_bad_frames leaves it out.") from None
        self.leave_out(origin.path, f"bad frame ({fault.reason})")
        self.warn(place, f"left out: {fault}", topic=f"{origin.path} {fault.reason}")


@dataclass(slots=True)
class _Reading:
    """A class, since a generator's context takes thrice the time, and each label enters one."""

    report: Report
    frame: Frame
    label: str
    is_needed: bool

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self.is_needed or not isinstance(error, Fault):
            return False
        self.report.drop_doubtful(self.frame, self.label, str(error), error.reason or "unclear")
        return True


def missing_extra(what: str, package: str, extra: str) -> Fault:
    install = f"pip install {package}"
    problem = f"{what} needs the package {package}, of the extra mpi-train[{extra}]."
    return Fault(None, f"{problem} Install it on rank 0's host with `{install}`.")


def quoted(text: object) -> str:
    """Offending text for a message: short, on one line, and safe to print."""
    shown = str(text).strip()
    return repr(shown if len(shown) <= 120 else shown[:117] + "...")
