"""The output of pw.x, cut into ionic steps. Their numbers stay text until they are used."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mpi_train.data.readers.espresso_settings import Settings
from mpi_train.data.readers.text import Lines, first_text, read_text
from mpi_train.data.readers.values import count_of

Table = tuple[list[str], list[int]]  # lines, and their numbers

_START = "Program PWSCF"
# One named group matches. Most are named after the field of Run or Step that they set.
_MARK = re.compile(
    rf"(?P<start>{_START})|number of atoms/cell += *(?P<atoms>\S+)"
    r"|celldm\(1\)= *(?P<alat>\S+)|(?P<axes>crystal axes:)|(?P<sites>site n\..*\(a(?:lat|_0) units)"
    r"|(?P<cell>CELL_PARAMETERS)|(?P<positions>ATOMIC_POSITIONS)"
    r"|(?:scf )?convergence threshold *= *(?P<threshold>\S+)"
    r"|(?P<moves_cell>press convergence|cell mass =)|(?P<moves_atoms>nstep +=)"
    r"|(?P<restart>Atomic positions and unit cell read)"
    r"|(?P<replaced>Atomic positions (?:from file used|read from:))"
    r"|(?:Entering Dynamics[:;] +it\w*|number of scf cycles) *= *(?P<count>\d+)"
    r"|(?P<is_begun>Self-consistent Calculation)|(?P<has_failed>convergence NOT achieved)"
    r"|(?P<solved>End of (?:self-consistent|band structure))"
    r"|!!? +total energy += *(?P<energy>\S+) Ry|estimated scf accuracy +< *(?P<accuracy>\S+) Ry"
    r"|(?P<is_refining>EXX: now go back)|(?P<is_refined>EXX self-consistency reached)"
    r"|(?P<forces>Forces acting on atoms)|(?P<stress>total +stress)"
    r"|(?P<moments>Magnetic moment per site)|(?P<error>Error in routine)"
    r"|(?P<is_done>JOB DONE)|(?P<is_slab>Boundary Conditions: Vacuum)"
)


@dataclass
class Run:
    settings: Settings
    atoms: int = 0
    alat: str = ""  # Bohr
    axes: Table | None = None
    sites: Table | None = None
    threshold: str = ""  # Ry, of the SCF
    moves_atoms: bool = False
    moves_cell: bool = False
    is_slab: bool = False  # in ESM's vacuum, for which pw.x writes zeros as the stress along z
    is_done: bool = False
    error: str = ""


@dataclass
class Step:
    """A geometry, and what was computed for it. The tables begin with their titles."""

    run: Run
    line: int
    cell: Table | None = None  # None: as in the header, and likewise the positions
    positions: Table | None = None
    is_placed: bool = True  # False where the output does not give the geometry
    count: int = 0  # of the steps so far, which goes on after a restart
    previous: "Step | None" = None  # for a restart: the geometry at which the run before it ended
    is_begun: bool = False
    is_solved: bool = False  # an SCF loop has ended
    is_cut: bool = False  # the run's output ends here, before its closing lines
    has_failed: bool = False
    is_refining: bool = False  # a hybrid's outer loop has been entered, and has not converged
    is_refined: bool = False
    energy: str = ""  # Ry, as are the next two
    accuracy: str = ""  # of the last SCF iteration
    threshold: str = ""
    forces: Table | None = None
    stress: Table | None = None
    moments: Table | None = None


def input_of(output: Path) -> list[Path]:
    """The run's input, if it lies beside the output."""
    start = first_text(output)
    if _START not in start:
        return []
    named = [Path(name).name for name in re.findall(r"Reading input from (\S+)\s*\n", start)[:1]]
    stem = output.name.rpartition(".out")[0] or output.stem
    candidates = (output.parent / name[:200] for name in (*named, f"{stem}.in", f"{stem}.pwi"))
    return [path for path in candidates if path.is_file()][:1]


def steps_of(path: Path) -> Iterator[Step]:
    """At least one. The last of each run is given even if nothing was computed for it."""
    input_text = "".join(text for file in input_of(path) for text in read_text(file))
    step = Step(Run(Settings(input_text)), 1)
    with Lines(path) as lines:
        for text, line in lines:
            run = step.run
            if not (mark := _MARK.match(text)):
                run.settings.note_line(text, line, lines)
                if not run.sites:
                    run.settings.note_header_line(text, line, lines)
            elif mark["start"]:
                step.is_cut = not run.is_done
                if run.atoms:
                    yield step
                step.previous = None
                step = Step(Run(Settings(input_text)), line, previous=step)
            elif (mark["cell"] or mark["positions"]) and run.sites:
                if step.is_begun or step.energy:
                    yield step
                    step = Step(run, line, step.cell, count=step.count)
                step.is_placed = True
                if mark["cell"]:
                    step.cell = _table(text, line, lines, 3)
                else:
                    step.positions = _table(text, line, lines, run.atoms)
            elif mark["is_begun"] and (step.forces or step.stress):
                yield step
                step = Step(run, line, step.cell, step.positions, is_placed=False, is_begun=True)
            else:
                _note(step, mark, line, lines)
    step.is_cut = not step.run.is_done
    yield step


def _table(text: str, line: int, lines: Lines, rows: int) -> Table:
    texts, numbers = lines.peek(rows)
    return [text, *texts], [line, *numbers]


def _note(step: Step, mark: re.Match[str], line: int, lines: Lines) -> None:
    run, text, name = step.run, mark.string, str(mark.lastgroup)
    # The header is printed again when the plane waves are renewed, with fewer digits than a step's.
    if name == "atoms" and not run.sites:
        run.atoms = count_of(mark[name], line)
    elif name == "alat" and not run.sites:
        run.alat = mark[name]
    elif name in ("axes", "sites") and not run.sites:
        setattr(run, name, _table(text, line, lines, 3 if name == "axes" else run.atoms))
    elif name == "threshold":
        run.threshold = mark[name]
    elif name == "restart" and run.sites and run.moves_cell:
        # A restart prints the input's geometry, and only then reads the one that it saved.
        step.is_placed = any(text.startswith("Nothing found") for text in lines.peek(2)[0])
    elif name == "replaced" and run.sites:
        step.is_placed = False
    elif name == "error":
        run.error = " ".join([text, *lines.peek(1)[0]])
    elif name in ("moves_atoms", "moves_cell", "is_slab", "is_done"):
        setattr(run, name, True)
    elif name in ("is_begun", "has_failed", "is_refining", "is_refined"):
        setattr(step, name, True)
    elif name == "solved":
        step.is_begun = step.is_solved = True
    elif name == "energy":
        step.energy, step.is_refined = mark[name], text.startswith("!!")
    elif name == "accuracy":
        step.accuracy, step.threshold = mark[name], run.threshold
    elif name == "forces":
        for _ in range(4):  # old versions report a negative density here
            if not lines.ahead.startswith(("atom", "Total", _START)):
                lines.advance(1)
        step.forces = _table(text, line, lines, run.atoms)
    elif name in ("stress", "moments"):
        setattr(step, name, _table(text, line, lines, 3 if name == "stress" else run.atoms))
    elif name == "count":
        step.count = int(mark[name][:9])
