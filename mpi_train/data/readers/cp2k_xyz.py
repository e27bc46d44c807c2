"""CP2K's XYZ trajectories of positions or forces, which state no units."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from mpi_train.data.readers.notes import CUT_OFF, Fault, quoted
from mpi_train.data.readers.signatures import CP2K_COMMENT
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.values import count_of, number_of


class Step(NamedTuple):
    number: int
    energy: float  # Hartree
    names: list[str]
    rows: list[str]  # three numbers each
    line: int
    lattice: str | None  # Å. This and the next are in FORMAT EXTXYZ only.
    pbc: str | None


def steps_in(path: Path | None) -> Generator[Step, None, None]:
    if path is None:
        return
    with closing(Lines(path)) as lines:
        for text, line in lines:
            (comment, *rows), numbers = lines.take(
                count_of(text, line) + 1, f"a step of {path.name}"
            )
            if numbers[-1] == lines.unfinished_line:
                raise Fault(CUT_OFF, f"{path.name} ends inside a line. Copy it again.", numbers[-1])
            if not (match := CP2K_COMMENT.fullmatch(comment)):
                problem = f"{quoted(comment)} in {path.name} is not CP2K's 'i = ..., E = ...'."
                raise Fault("bad comment", f"{problem} Correct it.", line + 1)
            parts = [[*row.split(None, 1), ""] for row in rows]
            names, rows = [part[0] for part in parts], [part[1] for part in parts]
            number, energy = int(match["step"]), number_of(match["energy"], "E", line + 1)
            yield Step(number, energy, names, rows, line, match["lattice"], match["pbc"])


class WrittenForces:
    """The -frc- file, which may be written more or less often, and may repeat steps' numbers."""

    def __init__(self, path: Path | None) -> None:
        self._places: dict[tuple[int, float], list[int]] = {}
        self._fault: Fault | None = None
        try:
            for place, step in enumerate(steps_in(path)):
                self._places.setdefault((step.number, step.energy), []).append(place)
        except Fault as fault:
            self._fault = fault  # kept until the steps before it have been used
        self.numbers = {number for number, _ in self._places}
        self._highest = max(self.numbers, default=-1)
        for places in self._places.values():
            places.reverse()
        self._steps, self._next = steps_in(path), 0

    def close(self) -> None:
        self._steps.close()

    def of(self, positions: Step) -> Step | None:
        """For the steps of the positions, in their order."""
        places = self._places.get((positions.number, positions.energy), [])
        while places:
            place = places.pop()
            while self._next <= place:
                step, self._next = next(self._steps), self._next + 1
                if self._next > place:
                    return step
        if self._fault and positions.number > self._highest:
            raise self._fault
        return None
