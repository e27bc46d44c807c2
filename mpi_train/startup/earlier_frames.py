"""Which of today's frames a run of release 0.1 or 0.2 had, and which of them are read anew.

The rules here are those releases' own, and must not follow today's.
"""

import contextlib
import glob
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.dataset import Dataset, Subset
from mpi_train.data.loading import content_digest
from mpi_train.data.readers import cp2k_labels, files_of, find_sources, labels, stress, vasprun
from mpi_train.data.readers.ase_corrections import LATER_PART
from mpi_train.data.readers.cp2k_files import is_force_table
from mpi_train.data.readers.formats import format_of
from mpi_train.data.readers.notes import Fault
from mpi_train.data.readers.signatures import PICKLE_SUFFIXES
from mpi_train.data.readers.sources import DATA_SUFFIXES, main_files, natural_order, vasp_run_of
from mpi_train.data.readers.text import plain_name
from mpi_train.errors import InputError
from mpi_train.model.potential import Potential
from mpi_train.records import Flags, Integers
from mpi_train.run_folder.checkpoints import Checkpoint
from mpi_train.run_folder.folder import LOG, SPLIT, RunFolder
from mpi_train.startup.frame_list import (
    TRAINING,
    UNUSED,
    VALIDATION,
    FrameList,
    draw_uses,
)
from mpi_train.startup.holding_out import count_for
from mpi_train.startup.labels.outliers import largest_forces
from mpi_train.startup.references.recording import position_checksums

# By format, what the readers have corrected. A run holds no labels to compare with.
_CP2K = "CP2K's units, cells, kinds, ghosts, fixed atoms and tables in files of their own"
CORRECTED_SINCE_0_2 = {
    "abacus": "ABACUS's kinds, left-handed cells, changing cells, restarts and edited STRU files",
    "castep-castep": "CASTEP's dispersion energy, units and steps",
    "cp2k-out": _CP2K,
    "cp2k-xyz": _CP2K,
    "espresso-out": "pw.x's restarts, hybrid functionals, slabs and names of species",
    "pymatgen-json": "the keys and arrays of pymatgen's JSON",
}
CORRECTED_SINCE_0_1 = CORRECTED_SINCE_0_2 | {
    "lammps-dump-text": "the elements, units and energy of LAMMPS's dumps",
    "qbox": "Qbox's units",
    "xsf": "the labels of ænet's XSF",
}
UNKNOWN_TO_0_1 = ("abacus", "aselmdb", "cp2k-out", "cp2k-xyz", "ml-ab", "mtp", "pymatgen-json")
UNKNOWN_FRAMES = (
    "The release that began this run did not record its frames, and they cannot be recovered "
    "exactly. The run may now use frames that it began without."
)
UNKNOWN_SPLIT = (
    "Its validation frames may differ too, and include some that it has trained on. Judge the "
    "model on other data, or start a new run."
)


def corrected_in(path: str) -> str | None:
    """What the reader of a file has corrected since 0.2, for the labels that `learn` stored."""
    return CORRECTED_SINCE_0_2.get(_format(path))


def warn_of_corrections(data: Dataset) -> bool:
    """Whether the structures of a distillation that 0.2 began may be read differently now."""
    for warning in (warnings := _corrections(data, CORRECTED_SINCE_0_2)):
        logger.warning(warning)
    return bool(warnings)


def _corrections(data: Dataset, corrected: dict[str, str]) -> list[str]:
    firsts = {corrected.get(_format(path)): path for path in reversed(_files(data))}
    return [
        f"The data may be read differently than when the run began: {path} has a format whose "
        f"reader has since been corrected, for {what}."
        for what, path in firsts.items()
        if what
    ]


def _format(path: str) -> str:
    with contextlib.suppress(Fault, OSError):  # the place of a DeePMD frame is no file
        return format_of(Path(path))
    return ""


def unread_by_0_1(patterns: Sequence[str]) -> list[int]:
    """Places among today's sources. It knew a folder's files only by name, and no pickle there."""
    expanded = [Path(pattern).expanduser() for pattern in patterns]
    globs = (str(path) for path in expanded if path.name.strip("*."))
    matches = (Path(own) for each in globs for own in glob.glob(each, recursive=True))  # noqa: PTH207
    named = {*expanded, *(own for own in matches if not plain_name(own).endswith(PICKLE_SUFFIXES))}
    return [
        place
        for place, own in enumerate(find_sources(patterns))
        if not (own in named or own.is_dir() or vasp_run_of(own))
        and not plain_name(own).endswith(DATA_SUFFIXES)
    ]


def digest_with_tables(patterns: Sequence[str]) -> str:
    """0.2 took each of CP2K's tables of forces for a source, which --skip_bad_frames skipped."""
    listed: list[Path] = []
    for pattern in patterns:
        sources = find_sources([pattern])
        tables = (path for own in sources for path in files_of(own) if is_force_table(path))
        listed += sorted({*sources, *tables}, key=natural_order)
    return content_digest(path for own in dict.fromkeys(listed) for path in main_files(own))


class Recovery:
    """Finds the run's frames among today's, from split.json or by drawing its split again.

    A draw depends on which frames had labels then. Where that is in doubt, guesses are checked
    against the checksums in the model's record and the counts in the log.
    """

    def __init__(
        self,
        saved: Checkpoint,
        start: Potential,
        config: TrainConfig,
        datasets: dict[str, Dataset],
        folder: RunFolder,
    ) -> None:
        self.review, self.config, self.datasets = saved.identity.review, config, datasets
        self.is_first, self.folder = saved.format == 1, folder
        self.train = datasets["train_data_path"]
        paths = {path for data in datasets.values() for path in _files(data)}
        self.formats = {path: _format(path) for path in paths}
        self.corrected = dict(CORRECTED_SINCE_0_1 if self.is_first else CORRECTED_SINCE_0_2)
        keys = (config.energy_key, config.forces_key, config.stress_key, config.virial_key)
        if not (config.skip_bad_frames or any(keys)):  # or 0.2 would have refused such a file
            del self.corrected["pymatgen-json"]
        last = None if self.is_first else start.record.last_round
        self.checksums = set(last.frames if last else ())  # the smallest of the training frames'
        log = "".join(path.read_text("utf-8", "replace") for path in folder.holding((LOG,)))
        sizes = r"Training data: (\S+) frames \(.*?\), (\S+) atoms \(.*?\), (\S+) edges"
        self.sizes = {tuple(int(n.replace(",", "")) for n in own) for own in re.findall(sizes, log)}

    def frames_and_review(self) -> tuple[dict[str, FrameList], dict[str, Any]]:
        changes = [change for data in self.datasets.values() for change in self._changes(data)]
        uses, is_exact = self._listed() or self._drawn()
        frames, review = {}, dict(self.review)
        for name, data in self.datasets.items():
            is_new = (uses[name] == UNUSED) & self._usable(data) & data.has_label.any(axis=1)
            held_out = review.get("also_held_out", []) if data is self.train else []
            is_new &= np.count_nonzero(is_new) > len(held_out)
            frames[name] = FrameList(*(own[~is_new] for own in FrameList.of(data, uses[name])))
        unknown = " ".join([UNKNOWN_FRAMES, *[UNKNOWN_SPLIT] * bool(self.config.valid_fraction)])
        if is_exact:
            review["changes"] = [f"{change} The run keeps its split." for change in changes]
        else:
            review["changes"] = [*changes, unknown]
        return frames, review

    def _changes(self, data: Dataset) -> Iterator[str]:
        """Each with its first place."""
        yield from _corrections(data, self.corrected)
        # Where 0.1 did the same, or had no such frame.
        is_known = self._had_labels(data) & (self.is_first | self._in(data, self.corrected))
        for remark, is_about in data.remarked().items():
            is_same = remark.endswith((stress.NEP_MARK, stress.NO_VOLUME))
            is_about = is_about & is_known & (self.is_first | ~data.has_label.any(axis=1))
            if is_about.any() and not is_same:
                place = data.origin(int(is_about.argmax()))
                yield f"The data is read differently than when the run began: {place}: {remark}."

    def _in(self, data: Dataset, formats: Any) -> Flags:
        """[frames]: whether its file has one of these formats."""
        texts = [
            index for index, text in enumerate(data.texts) if self.formats.get(text) in formats
        ]
        return np.isin(data.place[:, 0], texts)

    def _usable(self, data: Dataset) -> Flags:
        limit = self.config.max_force or np.inf
        return ~data.isolated_atom & (largest_forces(Subset.whole(data)) <= limit)

    def _had_labels(self, data: Dataset) -> Flags:
        """[frames]: the likeliest guess. Most labels that are left out today were taken then."""

        def remarked(*reasons: str) -> Flags:
            found = [own for remark, own in data.remarked().items() if remark.endswith(reasons)]
            return np.any([np.zeros(len(data), bool), *found], axis=0)

        is_labelled, is_left_out = data.has_label.any(axis=1), remarked("")
        if not self.is_first:
            is_left_out &= self._in(data, self.corrected) & ~remarked(cp2k_labels.UNCONVERGED)
            return is_labelled | is_left_out
        was_bad = remarked(stress.NOT_A_NUMBER, labels.PREDICTION) & self.config.skip_bad_frames
        was_bad |= remarked(vasprun.RESPONSE_ITERATIONS, LATER_PART) | self._in(
            data, UNKNOWN_TO_0_1
        )
        return (is_labelled | is_left_out) & ~was_bad

    def _guesses(self) -> Iterator[Flags]:
        """Which frames of the training files had labels: the likeliest guesses first."""
        data, guess = self.train, self._had_labels(self.train)
        # 0.2 kept its warnings, which name the first files that it could not read.
        warnings, files = "\n".join(self.review.get("warnings", ())), data.place[:, 0]
        skipped = {_ends(path)[0] for path in re.findall(r"\(\d+\): (.*): bad frame", warnings)}
        was_skipped = [n for n, own in enumerate(data.texts) if not skipped.isdisjoint(_ends(own))]
        was_read = ~(np.isin(files, was_skipped) & self._in(data, self.corrected))
        # Of a CASTEP file with several runs or steps, ASE often gave only the last.
        is_earlier = self._in(data, ["castep-castep"]) & (np.diff(files, append=-1) == 0)
        for own in (guess & was_read, guess, guess & was_read & ~is_earlier):
            yield own
            yield from (own ^ (is_about & was_read) for is_about in data.remarked().values())

    def _drawn(self) -> tuple[dict[str, Integers], bool]:
        """By option, a FrameList's `use`, and whether it is known to be the run's."""
        is_in_doubt = bool(self._in(self.train, self.corrected).any())
        is_in_doubt |= self.is_first and self.config.skip_bad_frames
        others = {name: self._had_labels(data) for name, data in self.datasets.items()}

        def draw(guess: Flags) -> dict[str, Integers]:
            labelled = {
                name: Subset(data, np.flatnonzero(own & ~data.isolated_atom))
                for name, own in (others | {"train_data_path": guess}).items()
                for data in [self.datasets[name]]
            }
            was_read = np.flatnonzero(guess | ~self.train.has_label.any(axis=1))
            held_out = was_read.take(self.review.get("also_held_out", []), mode="clip")
            return draw_uses(labelled, held_out, self._drawn_at_random)

        best = draw(others["train_data_path"])
        if not (self.checksums or self.sizes) or not (is_in_doubt or self.is_first):
            return best, not is_in_doubt
        least = math.inf
        for guess in self._guesses():
            with contextlib.suppress(InputError):  # too few frames are left
                if guess.any() and (misfit := self._misfit(uses := draw(guess))) < least:
                    best, least = uses, misfit
            if not least:
                # Without a draw, a frame may be new and have no part in the checksums.
                return best, bool(self.sizes or self.config.valid_fraction)
        return best, False

    def _drawn_at_random(self, train: Subset) -> Integers:
        """The rows of --valid_fraction. 0.2 took none whose elements no other frame had."""
        fraction, data, held = self.config.valid_fraction, train.dataset, list[int]()
        count = count_for(fraction, len(train.rows)) if fraction else 0
        order = np.random.RandomState(self.config.seed).permutation(train.rows)
        atoms_left = np.bincount(data.numbers[data.atoms_of(order)])  # by atomic number
        for row in order.tolist():
            if len(held) == count:
                break
            numbers = data.numbers[data.atom_start[row] : data.atom_start[row + 1]]
            rest = atoms_left - np.bincount(numbers, minlength=len(atoms_left))
            if self.is_first or rest[numbers].all():
                held.append(row)
                atoms_left = rest
        return np.array(held, np.int64)

    def _misfit(self, uses: dict[str, Integers]) -> int:
        """How many of the stored facts about the training frames speak against these."""
        data = self.train
        rows = np.flatnonzero((uses["train_data_path"] == TRAINING) & self._usable(data))
        size = len(rows), data.atom_count[rows].sum(), data.edge_count[rows].sum()
        misfit = int(bool(self.sizes) and size not in self.sizes)
        if self.checksums:
            smallest = sorted(set(position_checksums(Subset(data, rows))))[:64]
            misfit += len(self.checksums.symmetric_difference(smallest))
        return misfit

    def _listed(self) -> tuple[dict[str, Integers], bool] | None:
        """Like `_drawn`, from the split.json that 0.2 wrote. None if it does not fit the files."""
        listed = self.folder.read_json(SPLIT)
        if not listed or not (self.is_first or self._in(self.train, self.corrected).any()):
            return None
        uses = {name: np.full(len(data), UNUSED) for name, data in self.datasets.items()}
        options = {"train": "train_data_path", "valid": [*self.datasets][-1]}
        is_shifted = False
        for name, data in self.datasets.items():
            then = {
                (path, frame): TRAINING if key == "train" else VALIDATION
                for key, files in listed.items()
                for path, frames in files.items()
                for frame in frames
                if options[key] == name
            }
            rows = rows_today(list(then), [data.origin(row)[:2] for row in range(len(data))])
            if -1 in rows:
                return None
            uses[name][rows] = list(then.values())
            is_shifted |= data.place[rows, 1].tolist() != [frame for _, frame in then]
        return uses, not (is_shifted and self._misfit(uses))


def rows_today(then: Sequence[tuple[str, int]], today: Sequence[tuple[str, int]]) -> list[int]:
    """For each path and frame that 0.2 wrote down, its row in `today`, or -1."""
    rows = {place: row for row, place in enumerate(today)}
    last_then, last_today = dict(sorted(then)), dict(sorted(today))
    # The files may have moved, so they are known by as much of their paths' ends as fits.
    by_end = {end: path for path in last_today for end in _ends(path)}
    moves = {}
    for old, last in last_then.items():
        path = next(filter(None, map(by_end.get, _ends(old))), "")
        # Of appended runs it had only the last.
        is_from_the_end = path.endswith("running_scf.log") or _format(path) == "castep-castep"
        moves[old] = path, last_today[path] - last if is_from_the_end else 0
    return [rows.get((moves[old][0], frame + moves[old][1]), -1) for old, frame in then]


def _files(data: Dataset) -> list[str]:
    return [data.texts[path] for path in np.unique(data.place[:, 0]).tolist()]


def _ends(path: str) -> list[tuple[str, ...]]:
    """The longest first."""
    parts = Path(path).parts
    return [parts[start:] for start in range(len(parts))]
