"""Which files of a folder belong to one CP2K run."""

import re
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from mpi_train.data.readers.cp2k_input import Cp2kInput
from mpi_train.data.readers.notes import Fault
from mpi_train.data.readers.signatures import CP2K_COMMENT, CP2K_FORCES_START, identify
from mpi_train.data.readers.text import Lines, first_text

_TRAJECTORY = re.compile(r"(.*?)[-_.]?(pos|frc|vel)((?:[-_]\w*)?)\.xyz(?:\.gz|\.bz2|\.xz)?")
_OUTPUT_SUFFIXES = (".out", ".log", ".txt", ".gz", ".bz2", ".xz", "")
_NO_OUTPUT = (".xyz", ".inp", ".restart", ".stress_tensor", ".metadynLog")
_MOVING_RUN = re.compile(r"GLOBAL\| Run type +(?:MD|GEO_OPT|CELL_OPT)")
# Label: its section in FORCE_EVAL/PRINT, and the suffix of a file that FILENAME sends it to.
_TABLES = {"forces": ("FORCES", ".xyz"), "stress": ("STRESS_TENSOR", ".stress_tensor")}
_SECTIONS = {"pos": "TRAJECTORY", "frc": "FORCES", "vel": "VELOCITIES", "cell": "CELL"}
_INPUT_SUFFIXES = (".inp", ".restart")
_TABLE_STEP = r"-1(?:_(\d{1,12}))?"


class Companions(NamedTuple):
    forces: Path | None
    cells: Path | None
    inputs: list[Path]  # or restart files, which have the same form
    outputs: list[Path]

    def paths(self) -> list[Path]:
        return [*filter(None, (self.forces, self.cells)), *self.inputs, *self.outputs]


def content_of(path: Path) -> str | None:
    """pos, frc or vel, for one of CP2K's trajectories."""
    if not (".xyz" in path.name and path.is_file() and identify(path) == "cp2k-xyz"):
        return None
    if match := _TRAJECTORY.fullmatch(path.name):
        return match[2]
    return next((content for content, own in _named_run(path).items() if own == path), None)


def sibling(path: Path, content: str) -> Path | None:
    """The run's file of that content."""
    return _named_run(path).get(content) or _sibling_by_name(path, content)


def _named_run(path: Path) -> dict[str, Path]:
    """By content, the files of a run that has `path`, if its input names any with FILENAME =."""
    for stated in sorted(p for p in path.parent.iterdir() if p.suffix in _INPUT_SUFFIXES):
        files = _named_files(stated, *_version_of(stated)) if stated.is_file() else {}
        if path in files.values():
            return {content: own for content, own in files.items() if own.is_file()}
    return {}


@lru_cache(maxsize=16_384)
def _named_files(path: Path, *_: int) -> dict[str, Path]:
    stated, files = Cp2kInput(path), {"input": path}
    names = {c: stated.root.at(f"MOTION/PRINT/{s}").text("FILENAME") for c, s in _SECTIONS.items()}
    for content, name in names.items():
        stem = "-".join(filter(None, (stated.project, name)))
        usual = f"{stem}-1.cell" if content == "cell" else f"{stem}-{content}-1.xyz"
        files[content] = path.parent / (name[1:] if name.startswith("=") else usual)[:250]
    return files if any(name.startswith("=") for name in names.values()) else {}


def _sibling_by_name(path: Path, content: str) -> Path | None:
    """FILENAME may add to its name, but its steps are the same."""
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
    return match.group("step", "energy") if match else None


def trajectories_of(output: Path) -> list[Path]:
    """The positions that a main output belongs to."""
    stated = input_of(output).paths[:1]
    named = [own for path in stated if (own := _named_files(path, *_version_of(path)).get("pos"))]
    named = list(filter(Path.is_file, named))
    candidates = named or sorted(output.parent.glob("*pos*.xyz*"))
    if candidates and re.search(r"GLOBAL\| Run type +ENERGY", first_text(output)):
        with suppress(Fault), Lines(output) as lines:  # its reader explains any damage
            if not any(_MOVING_RUN.match(text) for text, _ in lines):
                return []
    return [p for p in candidates if content_of(p) == "pos" and (named or _is_of(output, p))]


def companions_of(positions: Path) -> Companions:
    match = _TRAJECTORY.fullmatch(positions.name)
    if not match:
        return Companions(None, None, [], [])
    files = sorted(path for path in positions.parent.iterdir() if path.is_file())
    cells = positions.with_name(f"{match[1]}{match[3]}.cell")
    inputs = [path for path in files if path.suffix in _INPUT_SUFFIXES]
    outputs = [p for p in files if p.suffix in _OUTPUT_SUFFIXES and identify(p) == "cp2k-out"]
    return Companions(
        _sibling_by_name(positions, "frc"),
        cells if cells.is_file() else None,
        *([path for path in paths if _is_of(path, positions)] for paths in (inputs, outputs)),
    )


def _is_of(path: Path, positions: Path) -> bool:
    """Unless it names another project."""
    names = r"(?im)^ *(?:GLOBAL\| Project name|PROJECT(?:_NAME)?)\s+\"?([^\s\"$]+)"
    project, match = re.search(names, first_text(path)), _TRAJECTORY.fullmatch(positions.name)
    # The output cuts a long name at its front.
    return not project or not match or match[1].endswith(Path(project[1]).name)


def run_of(positions: Path) -> tuple[Companions, Cp2kInput]:
    """With the outputs of any name, such as a queue's job.o123, and the input that is believed."""
    files = companions_of(positions)
    if named := _named_run(positions):
        own = (p for p in _outputs_in(positions.parent) if trajectories_of(p) == [positions])
        files = files._replace(
            forces=named.get("frc", files.forces),
            cells=named.get("cell", files.cells),
            outputs=list(dict.fromkeys([*own, *files.outputs])),
        )
        return files, Cp2kInput(named["input"])
    if not (match := _TRAJECTORY.fullmatch(positions.name)):
        return files, Cp2kInput()
    more = (path for path in _outputs_in(positions.parent) if path not in files.outputs)
    files.outputs[:0] = [path for path in more if _is_of(path, positions)]
    # CP2K wrote the restart file itself, so it comes first.
    restart = positions.with_name(f"{match[1]}{match[3]}.restart")
    given = [path.parent / name for path in files.outputs if (name := _header_of(path).input_name)]
    others = sorted(files.inputs, key=lambda path: path.suffix != ".inp")
    fallback = Cp2kInput()
    for path in dict.fromkeys([restart, *given, *others, *sorted(positions.parent.glob("*.in"))]):
        stated = Cp2kInput(path)
        if stated.run_type.startswith("ENERGY") or not stated.root.parts:
            continue
        if stated.project == match[1]:
            return files, stated
        if not fallback.paths and match[1].startswith(stated.project):  # FILENAME adds to it
            fallback = stated
    return files, fallback


def input_of(output: Path, name: str = "") -> Cp2kInput:
    """The one that the output names, or else the one that is named like it."""
    header, like = _header_of(output), f"{output.name.partition('.')[0]}.inp"
    stated = Cp2kInput(output.parent / (Path(name).name or header.input_name or like))
    return stated if stated.project.endswith(header.project) else Cp2kInput()


def table_files(output: Path, stated: Cp2kInput, label: str) -> dict[int, Path]:
    """By step, the files to which FILENAME has sent the forces or the stress."""
    section, suffix = _TABLES[label]
    name = stated.root.at(f"FORCE_EVAL/PRINT/{section}").text("FILENAME")[:200]
    if stated.paths and name in ("", "__STD_OUT__"):
        return {}
    given = output.parent / name.removeprefix("=")
    if name.startswith("="):
        return {0: given} if given.is_file() else {}
    if "/" in name:  # then the project's name is not put before it
        folder, stem = given.parent, re.escape(given.name)
    else:
        project = re.escape(stated.project or _header_of(output).project)
        folder, stem = output.parent, f"{project}-{re.escape(name) or '(?!pos-|frc-|vel-)[^-]+'}"
    pattern = re.compile(stem + _TABLE_STEP + re.escape(suffix))
    matches = ((pattern.fullmatch(path.name), path) for path in sorted(folder.glob(f"*{suffix}")))
    return {int(match[1] or 0): path for match, path in matches if match}


def is_starting_structure(path: Path) -> bool:
    """Whether an input beside it has it as its COORD_FILE_NAME."""
    return path.name in _starting_structures(path.parent, *_version_of(path.parent))


@lru_cache(maxsize=16)
def _starting_structures(folder: Path, *_: int) -> set[str]:
    topologies = (Cp2kInput(p).root.at("FORCE_EVAL/SUBSYS/TOPOLOGY") for p in folder.glob("*.inp"))
    return {Path(own.text("COORD_FILE_NAME", "COORD_FILE")).name for own in topologies}


def is_force_table(path: Path) -> bool:
    return path.is_file() and bool(re.match(CP2K_FORCES_START, first_text(path)))


def table_family(table: Path) -> Path:
    """What the tables of all steps of one run have in common."""
    return table.with_name(re.sub(rf"{_TABLE_STEP}\.xyz$", "-1", table.name))


def outputs_of(table: Path) -> list[Path]:
    """Those that a file of forces belongs to."""
    outputs = _outputs_in(table.parent)
    likely = [path for path in outputs if table.name.startswith(f"{_header_of(path).project}-")]
    return [p for p in likely or outputs if table in table_files(p, input_of(p), "forces").values()]


def is_shared(table: Path, label: str, output: Path) -> bool:
    """Whether the run of another output has appended to it."""
    project = _header_of(output).project
    others = (p for p in _outputs_in(output.parent) if p.resolve() != output.resolve())
    if table.name.startswith(f"{project}-"):
        others = (path for path in others if _header_of(path).project == project)
    return any(table in table_files(path, input_of(path), label).values() for path in others)


def consulted_files(source: Path) -> list[Path]:
    """The outputs, inputs and tables that decide what positions or an output read as."""
    found, pairs = [], []
    with suppress(Fault, OSError):  # its reader explains any damage
        if content_of(source) == "pos":
            files, stated = run_of(source)
            found += [*files.paths(), *stated.paths]
            pairs = [(output, stated) for output in files.outputs]
        elif source.is_file() and identify(source) == "cp2k-out":
            pairs = [(source, input_of(source))]
        for output, stated in pairs:
            tables = (table_files(output, stated, label).values() for label in _TABLES)
            found += chain(stated.paths, *tables)
    return found


class _Header(NamedTuple):
    project: str
    input_name: str


def _outputs_in(folder: Path) -> list[Path]:
    files = (path for path in folder.iterdir() if path.suffix not in _NO_OUTPUT and path.is_file())
    return sorted(path for path in files if _start_of(path, *_version_of(path)))


def _header_of(output: Path) -> _Header:
    return _start_of(output, *_version_of(output)) or _Header("", "")


def _version_of(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@lru_cache(maxsize=16_384)  # each run of a folder asks about all the others
def _start_of(path: Path, *_: int) -> _Header | None:
    """None for a file that is not CP2K's output."""
    if identify(path) != "cp2k-out":
        return None
    start, labels = first_text(path), (r"GLOBAL\| Project name", r"CP2K\| Input file name")
    matches = (re.search(rf"{label} +(\S+)", start) for label in labels)
    return _Header(*(Path(match[1]).name[:200] if match else "" for match in matches))
