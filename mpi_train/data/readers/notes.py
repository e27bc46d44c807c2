"""How readers report: faults that stop a frame, and notes on what was used or left out."""

from dataclasses import dataclass, field

from mpi_train.errors import InputError
from mpi_train.records import Origin

_MAX_WARNINGS = 100
CUT_OFF = "cut off"


@dataclass
class ReadNotes:
    """What the readers saw beside the frames. Plain JSON types, so that a store can keep it."""

    label_keys: dict[str, dict[str, int]] = field(default_factory=dict)  # label: key: frames
    left_out: dict[str, int] = field(default_factory=dict)  # file and reason: count
    warnings: list[str] = field(default_factory=list)


class Fault(Exception):
    """Bad input, raised where the file and frame are not known. `Report.reject` adds them."""

    def __init__(self, reason: str | None, message: str, line: int = 0) -> None:
        super().__init__(message)
        # A few words to count skipped frames by. None where skipping would hide a wrong setting.
        self.reason = reason
        self.line = line


class Report:
    """Fills the notes of one pass over the data, and decides what becomes of a bad frame."""

    def __init__(self, notes: ReadNotes, skip_bad_frames: bool = False) -> None:
        self._notes = notes
        self._skip = skip_bad_frames
        self._topics: set[str] = set()

    def count_key(self, label: str, key: str) -> None:
        counts = self._notes.label_keys.setdefault(label, {})
        counts[key] = counts.get(key, 0) + 1

    def leave_out(self, path: str, reason: str) -> None:
        entry = f"{path}: {reason}"
        self._notes.left_out[entry] = self._notes.left_out.get(entry, 0) + 1

    def warn(self, place: object, message: str, topic: str = "") -> None:
        """Warn at the first place where a message, or its topic, comes up."""
        topic = topic or message
        if topic not in self._topics and len(self._topics) < _MAX_WARNINGS:
            self._topics.add(topic)
            self._notes.warnings.append(f"{place}: {message}")

    def reject(self, origin: Origin, fault: Fault) -> None:
        """Raise the fault as the user should see it, or count the frame if asked to skip it."""
        place = origin._replace(line=fault.line or origin.line)
        if fault.reason is None:
            raise InputError(f"{place}: {fault}") from None
        if not self._skip:
            raise InputError(f"{place}: {fault} --skip_bad_frames leaves it out.") from None
        self.leave_out(origin.path, f"bad frame ({fault.reason})")
        self.warn(place, f"left out: {fault}", topic=f"{origin.path} {fault.reason}")


def quoted(text: object) -> str:
    """Offending text for a message: short, on one line, and safe to print."""
    shown = str(text).strip()
    return repr(shown if len(shown) <= 120 else shown[:117] + "...")
