"""Which files of a folder belong to one CP2K run."""

import re
from pathlib import Path
from typing import NamedTuple

from mpi_train.data.readers.signatures import CP2K_COMMENT, identify
from mpi_train.data.readers.text import first_text

_TRAJECTORY = re.compile(r"(.*?)[-_.]?(pos|frc|vel)((?:[-_]\w*)?)\.xyz(?:\.gz|\.bz2|\.xz)?")
_OUTPUT_SUFFIXES = (".out", ".log", ".txt", ".gz", ".bz2", ".xz", "")


class Companions(NamedTuple):
    forces: Path | None
    cells: Path | None
    inputs: list[Path]  # or restart files, which have the same form
    outputs: list[Path]

    def paths(self) -> list[Path]:
        return [*filter(None, (self.forces, self.cells)), *self.inputs, *self.outputs]


def content_of(path: Path) -> str | None:
    """pos, frc or vel, for one of CP2K's trajectories."""
    match = _TRAJECTORY.fullmatch(path.name)
    return match[2] if match and path.is_file() and identify(path) == "cp2k-xyz" else None


def sibling(path: Path, content: str) -> Path | None:
    """The run's file of that content. The input may name it freely, but its steps are the same."""
    if not (match := _TRAJECTORY.fullmatch(path.name)):
        return None
    other = path.with_name(path.name[: match.start(2)] + content + path.name[match.end(2) :])
    if other.is_file():
        return other
    others = (p for p in sorted(path.parent.glob(f"*{content}*.xyz*")) if content_of(p) == content)
    return next((other for other in others if _first_step(other) == _first_step(path)), None)


def _first_step(trajectory: Path) -> tuple[str, ...] | None:
    """Its number and its energy."""
    match = CP2K_COMMENT.search(first_text(trajectory))
    return match.groups() if match else None


def trajectories_of(output: Path) -> list[Path]:
    """The positions that a main output belongs to."""
    if re.search(r"GLOBAL\| Run type +ENERGY", first_text(output)):
        return []
    candidates = sorted(output.parent.glob("*pos*.xyz*"))
    return [path for path in candidates if content_of(path) == "pos" and _is_of(output, path)]


def companions_of(positions: Path) -> Companions:
    match = _TRAJECTORY.fullmatch(positions.name)
    if not match:
        return Companions(None, None, [], [])
    files = sorted(path for path in positions.parent.iterdir() if path.is_file())
    cells = positions.with_name(f"{match[1]}{match[3]}.cell")
    inputs = [path for path in files if path.suffix in (".inp", ".restart")]
    outputs = [p for p in files if p.suffix in _OUTPUT_SUFFIXES and identify(p) == "cp2k-out"]
    return Companions(
        sibling(positions, "frc"),
        cells if cells.is_file() else None,
        *([path for path in paths if _is_of(path, positions)] for paths in (inputs, outputs)),
    )


def _is_of(path: Path, positions: Path) -> bool:
    """Unless it names another project."""
    names = r"(?im)^ *(?:GLOBAL\| Project name|PROJECT(?:_NAME)?)\s+\"?([^\s\"$]+)"
    project, match = re.search(names, first_text(path)), _TRAJECTORY.fullmatch(positions.name)
    # The output cuts a long name at its front.
    return not project or not match or match[1].endswith(Path(project[1]).name)


def added_files(source: Path) -> list[Path]:
    """The files that decide what `source` reads as, beyond those that release 0.2 looked at."""
    return []
