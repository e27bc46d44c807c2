"""The loop's calls of `train` and of its review, and the files of labels that these are given.

`train` compares files, and --offset_per_file shifts them, so what shares a file matters. Usually
the given labels make one, and the rounds' labels another. Kept apart, each given file and each
round has its own. Only rank 0 writes them.
"""

import dataclasses
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ase import Atoms

from mpi_train.config.learn import DEFAULT_LEARNING_MEMBERS, LearnConfig
from mpi_train.config.option import fields_of
from mpi_train.config.reading import ReadOptions
from mpi_train.config.train import TrainConfig
from mpi_train.data.readers.levels import SETTINGS_KEY
from mpi_train.errors import Diverged, InputError
from mpi_train.files import explaining_write_errors, write_whole
from mpi_train.inference.committee import committee_size
from mpi_train.records import LABELS
from mpi_train.run_folder.folder import RunFolder
from mpi_train.session import Session
from mpi_train.startup.intake import Intake, review_data
from mpi_train.workflows.learn import folder as files
from mpi_train.workflows.learn.folder import LearnFolder
from mpi_train.workflows.learn.frames import labels_in_use, write_atoms

LONGEST_NAME = 50
OWN_OFFSET = "the part with an energy offset of its own"  # as a stated setting
# Those of `train` that `learn` has too, with another meaning or for other files.
OWN_OPTIONS = {*fields_of(ReadOptions), "valid_fraction", "population"} - {"keep_isolated_atoms"}
OWN_OPTIONS |= {"train_data_path", "valid_data_path"}
BY_KIND = ("stress_loss_ratio", "keep_isolated_atoms")  # a NEP has other defaults


@dataclasses.dataclass
class Trainings:
    """Trains and reviews for the loop. Its methods are collective."""

    session: Session
    config: LearnConfig
    folder: LearnFolder
    train: Callable[[Session, TrainConfig], None]

    def committee_settings(self, start: str) -> dict[str, Any]:
        members = self.session.world.from_root(lambda: committee_size(Path(start).expanduser()))
        members = self.config.population or members or DEFAULT_LEARNING_MEMBERS
        # Labels are too dear to resample. Members differ by their start and the frames' order.
        return {"population_mode": "committee", "population": members, "resample": False}

    def config_for(self, number: int, start: str, **settings: Any) -> TrainConfig:
        """A round's options for `train`. As there, a doubt that was accepted once stays so."""
        shared = (fields_of(TrainConfig).keys() & fields_of(LearnConfig).keys()) - OWN_OPTIONS
        values = {name: getattr(self.config, name) for name in shared}
        # Or they would count as given, to the recipe and against a stored round's own.
        for name in ("exchange_dtype", "sync_every", "outer_lr", *BY_KIND):
            if values[name] == getattr(TrainConfig, name):
                del values[name]
        values |= {"load_model_path": start, "seed": (self.config.seed + number) % 2**32}
        values["accept"] += tuple(self.session.world.from_root(self.folder.accepted))
        config = TrainConfig(**values | settings)
        config.refuse_options_without_effect()
        return config

    def config_for_given_labels(self) -> TrainConfig:
        """That of `train` on the user's own files, with the user's keys and units."""
        names = (*fields_of(ReadOptions), "train_data_path", "valid_data_path")
        reading = {name: getattr(self.config, name) for name in names}
        return self.config_for(0, self.config.load_model_path, **reading)

    def review(self, config: TrainConfig) -> Intake:
        """Refuses what `train` would."""
        session, world = self.session, self.session.world
        session.watchdog.activity = "the review of the labels"
        with world.freeing_groups(), session.log.warnings.about("run"):
            return review_data(world, session.device_for(config), config, session.stop_if_asked)

    def review_round(
        self, number: int, start: str, new: Sequence[Atoms], **settings: Any
    ) -> list[str]:
        """Reviews `new` beside all labels in use. Returns the names of the accepted doubts.

        A refusal leaves the files that it names. Without `new`, all rounds are compared.
        """
        world, place = self.session.world, self.folder.round(number) / files.REVIEW
        is_apart = self.config.offset_per_file or not new
        paths = world.from_root(lambda: _write_for_review(self.folder, place, new, is_apart))
        # These act on no file of ours, but the review can tell when they were not the labeller's.
        settings |= {f"{label}_unit": getattr(self.config, f"{label}_unit") for label in LABELS}
        intake = self.review(self.config_for(number, start, train_data_path=paths, **settings))
        world.on_root(lambda: shutil.rmtree(place, ignore_errors=True))
        return intake.splits.review.accepted

    def fit(self, number: int, start: str, save_path: Path, **settings: Any) -> None:
        """Starts or continues a training on the labels up to round `number`."""
        session, run = self.session, RunFolder(save_path)

        def has_begun() -> bool:
            return bool(run.holding(("checkpoint*.pt",)))

        def data_paths() -> dict[str, list[Path]]:
            # A training goes on only with the very bytes that it began with.
            if not (has_begun() and _sides_on_disk(self.folder, number)["train_data_path"]):
                _write_sides(self.folder, number, self.config.offset_per_file)
            return _sides_on_disk(self.folder, number)

        data = session.world.from_root(data_paths)
        config = self.config_for(number, start, save_path=save_path, **data, **settings)
        try:
            with session.log.inner_job():
                self.train(session, config)
        except (InputError, Diverged) as error:
            if session.world.from_root(has_begun):
                error.args = (
                    f"{error}\nlearn has no --overwrite. To begin this training anew, remove "
                    f"{save_path} alone, which holds no label.",
                )
            raise
        finally:
            if session.world.is_root:
                for warning in run.read_summary().get("warnings", ()):
                    session.log.append(f"Warning: In the training of {save_path}: {warning}")


def _write_sides(folder: LearnFolder, number: int, is_apart: bool) -> None:
    """Writes the given labels to round 0's folder, and the rounds' labels to round `number`'s."""
    for owner, numbers in {number: range(1, number + 1), 0: range(1)}.items():
        frames = labels_in_use(folder, numbers)
        for side in files.SIDES:
            for stale in folder.round(owner).glob(f"{side}*.xyz"):
                with explaining_write_errors(stale):
                    stale.unlink()
            chosen = [atoms for atoms in frames if atoms.info["split"] == side]
            for name, own in _by_file(chosen, is_apart).items():
                write_atoms(folder.round(owner) / f"{side}{f'_{name}' * is_apart}.xyz", own)


def write_joined(folder: LearnFolder, numbers: Sequence[int], is_apart: bool) -> None:
    """The labelled.xyz of all rounds. Offsets within a file would not be seen, so it names them."""
    path = folder.path / files.LABELLED
    if is_apart or any(folder.path.glob("rounds/*/train_*.xyz")):  # as `_write_sides` names them
        by_file = _by_file(labels_in_use(folder, numbers), is_apart=True)
        for name, frames in by_file.items():
            for atoms in frames:
                atoms.info[SETTINGS_KEY] = {OWN_OFFSET: name} | atoms.info.get(SETTINGS_KEY, {})
        return write_atoms(path, [atoms for frames in by_file.values() for atoms in frames])
    with explaining_write_errors(path):
        joined = b"".join((folder.round(own) / files.LABELLED).read_bytes() for own in numbers)
    write_whole(path, joined)


def _sides_on_disk(folder: LearnFolder, number: int) -> dict[str, list[Path]]:
    """The files of `_write_sides`, by the option of `train` that takes them."""
    places = [folder.round(owner) for owner in sorted({0, number})]
    return {
        f"{side}_data_path": [path for own in places for path in sorted(own.glob(f"{side}*.xyz"))]
        for side in files.SIDES
    }


def _write_for_review(
    folder: LearnFolder, place: Path, new: Sequence[Atoms], is_apart: bool
) -> list[Path]:
    """Writes the labels in use. `new` has its own file, and replaces any of the same folder."""
    renewed = {atoms.info["label_folder"] for atoms in new}
    in_use = labels_in_use(folder, range(folder.rounds_begun() + 1))
    by_file = _by_file((a for a in in_use if a.info.get("label_folder") not in renewed), is_apart)
    by_file |= {"new_labels": list(new)} if new else {}
    shutil.rmtree(place, ignore_errors=True)
    for name, frames in by_file.items():
        write_atoms(place / f"{name}.xyz", frames)
    return [place / f"{name}.xyz" for name in by_file]


def _by_file(frames: Iterable[Atoms], is_apart: bool) -> dict[str, list[Atoms]]:
    by_file, sources = dict[str, list[Atoms]](), dict[str, int]()
    for atoms in frames:
        if "round" in atoms.info:
            name = f"round_{atoms.info['round']}" if is_apart else "earlier_labels"
        elif is_apart:
            source = str(atoms.info["source_file"])
            index = sources.setdefault(source, len(sources))
            name = f"given_{index}_{Path(source).stem[:LONGEST_NAME]}"
        else:
            name = "given_labels"
        by_file.setdefault(name, []).append(atoms)
    return by_file
