"""The training, validation and test sets of a run."""

import dataclasses
from typing import NamedTuple

import numpy as np
from loguru import logger

from mpi_train.calibration.outliers import largest_forces
from mpi_train.config.accept import Doubts
from mpi_train.config.reading import ReadOptions
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.data.loading import DataLoader, LoadedData
from mpi_train.data.summary import describe, name_frames, report_notes, report_overlap, symbols
from mpi_train.errors import InputError
from mpi_train.model.record import TrainingRecord, require_seen_elements
from mpi_train.training.review import Review


class Splits(NamedTuple):
    train: Subset
    isolated_atoms: Subset  # of the training files; after the review, those to reproduce
    valid: Subset | None
    test: Subset | None
    digests: dict[str, str | None]  # by option, of the files that decide the run's result
    replay: Subset | None = None
    review: Review = Review()  # with what the summary lists as accepted, and its warnings

    def by_option(self) -> list[tuple[str, Subset]]:
        """The training and validation frames, each with the option whose files have them."""
        has_own_files = self.digests["valid_data_path"] is not None
        option = "valid_data_path" if has_own_files else "train_data_path"
        return [("train_data_path", self.train), *([(option, self.valid)] if self.valid else [])]

    def reviewed(self, review: Review) -> "Splits":
        datasets = {name: review.applied_to(own.dataset, name) for name, own in self.by_option()}
        train, *valid = (Subset(datasets[name], own.rows) for name, own in self.by_option())
        atoms = Subset(train.dataset, np.array(review.isolated_atoms, np.int64))
        return self._replace(
            train=train, valid=next(iter(valid), None), isolated_atoms=atoms, review=review
        )


def load_splits(loader: DataLoader, config: TrainConfig) -> Splits:
    """Collective."""
    loaded = {
        name: loader.load(patterns, require_keys=name == "train_data_path")
        for name in ("train_data_path", "valid_data_path", "test_data_path")
        if (patterns := getattr(config, name))
    }
    if config.replay_data_path:
        graphs = dataclasses.replace(loader.graphs, needs_labels=False)
        # It comes from elsewhere, so the flags for the user's own keys and units do not apply.
        usual = ReadOptions(skip_bad_frames=config.skip_bad_frames)
        for_replay = dataclasses.replace(loader, options=usual, graphs=graphs)
        loaded["replay_data_path"] = for_replay.load(config.replay_data_path, require_keys=False)
    subsets = {name: _usable(data, name, loader.world.is_root) for name, data in loaded.items()}
    train, valid = subsets["train_data_path"], subsets.get("valid_data_path")
    if config.valid_fraction:
        train, valid = _hold_out(train, config.valid_fraction, config.seed)
    if config.max_force is not None:
        train = _within_force_limit(train, config.max_force, "training", loader.world.is_root)
        if valid is not None:
            valid = _within_force_limit(valid, config.max_force, "validation", loader.world.is_root)

    lone = np.flatnonzero(train.dataset.isolated_atom)
    digests = {
        name: loaded[name].digest if name in loaded else None
        for name in ("train_data_path", "valid_data_path", "replay_data_path")
    }
    test, replay = subsets.get("test_data_path"), subsets.get("replay_data_path")
    if replay is not None and len(replay.rows) < 2:
        raise InputError("--replay_data_path has one frame. Give many, of varied composition.")
    splits = Splits(train, Subset(train.dataset, lone), valid, test, digests, replay)
    require_scores(splits, config)
    loader.world.on_root(lambda: _report(splits, loaded))
    return splits


def require_scores(splits: Splits, config: TrainConfig) -> None:
    _require_labels(splits.train, config)
    if splits.valid is not None:
        _require_a_score(splits.valid, config)


def require_seen_in_held_out(splits: Splits, start: TrainingRecord, doubts: Doubts) -> None:
    """Errors on an element that the model never saw would say nothing, and choose the model."""
    if start.known_elements is None:
        return
    seen = {*start.known_elements, *splits.train.elements().tolist()}
    record = TrainingRecord(known_elements=tuple(sorted(seen)))
    # What --valid_fraction draws is no fault of the user's, and has a warning of its own.
    for subset in (splits.valid if splits.digests["valid_data_path"] else None, splits.test):
        if subset is not None and (unseen := record.unseen(subset.elements())):
            data, atoms = subset.dataset, subset.dataset.atoms_of(subset.rows)
            first = subset.rows[data.owners(subset.rows)[np.isin(data.numbers[atoms], unseen)][0]]
            numbers = data.numbers[data.atoms_of(np.array([first]))]
            require_seen_elements(record, numbers, str(data.origin(first)), doubts)


def _usable(data: LoadedData, option: str, is_root: bool) -> Subset:
    if is_root:
        report_notes(data.notes)
    rows = np.flatnonzero(~data.dataset.isolated_atom)
    if not len(rows):
        left = "isolated atoms alone" if len(data.dataset) else "no frame that can be used"
        raise InputError(f"--{option} has {left}. Add files with labelled structures.")
    return Subset(data.dataset, rows)


def _within_force_limit(subset: Subset, limit: float, name: str, is_root: bool) -> Subset:
    data, rows = subset
    is_beyond = largest_forces(subset) > limit
    if is_beyond.all():
        raise InputError(f"--max_force {limit:g} leaves no {name} frame. Raise it.")
    if is_beyond.any() and is_root:
        frames = name_frames([data.origin(row) for row in rows[is_beyond]])
        logger.info(f"--max_force leaves out {is_beyond.sum():,} {name} frames: {frames}")
    return Subset(data, rows[~is_beyond])


def _hold_out(subset: Subset, fraction: float, seed: int) -> tuple[Subset, Subset]:
    count = max(1, round(fraction * len(subset.rows)))
    if count >= len(subset.rows):
        raise InputError(
            f"--valid_fraction {fraction} leaves none of the {len(subset.rows)} frames to train on."
        )
    # RandomState, unlike Generator, gives the same order in every version of NumPy.
    order = np.random.RandomState(seed).permutation(subset.rows)
    held, kept = np.sort(order[:count]), np.sort(order[count:])
    return Subset(subset.dataset, kept), Subset(subset.dataset, held)


def _require_labels(train: Subset, config: TrainConfig) -> None:
    """A run that lacks a label that it was meant to learn from would waste its whole time."""
    asked = (
        ("energy", config.include_energy, "--energy_key", "include_energy"),
        ("forces", config.include_forces, "--forces_key", "include_forces"),
        ("stress", config.include_stresses, "--stress_key or --virial_key", "include_stresses"),
    )
    files = " ".join(config.train_data_path)
    for label, is_asked, key_flag, switch in asked:
        if is_asked and not len(train.having(label)):
            raise InputError(
                f"{files}: no training frame has {label}. If the label has another name, give it "
                f"with {key_flag}. To train without it, pass --no-{switch}."
            )
    if not _has_a_loss(train, config):
        raise InputError(
            f"{files}: no frame has a label that is trained on, with a weight above 0."
        )


def _require_a_score(valid: Subset, config: TrainConfig) -> None:
    if not _has_a_loss(valid, config):
        raise InputError(
            "No validation frame has a label that is trained on, so no model could be chosen. "
            "Give other validation data, or check its keys."
        )


def _has_a_loss(subset: Subset, config: TrainConfig) -> bool:
    data, rows = subset
    return bool((data.has_label[rows] * data.weights[rows] * config.loss_ratios).any())


def _report(splits: Splits, loaded: dict[str, LoadedData]) -> None:
    logger.info(describe("Training data", splits.train, loaded["train_data_path"].notes))
    if len(splits.isolated_atoms.rows):
        elements = symbols(splits.isolated_atoms.elements())
        logger.info(f"Isolated atoms: {elements}")
    others = (
        ("validation", splits.valid, "valid_data_path"),
        ("test", splits.test, "test_data_path"),
    )
    for name, subset, option in others:
        if subset is None:
            continue
        data = loaded.get(option)
        logger.info(describe(f"{name.capitalize()} data", subset, data.notes if data else None))
        report_overlap(splits.train, subset, name)
        if data and data.dataset.isolated_atom.any():
            logger.info(f"The {name} data's isolated atoms are not scored.")
    if splits.replay is not None:
        logger.info(describe("Replay data", splits.replay, loaded["replay_data_path"].notes))
    if splits.valid is None:
        logger.warning(
            "No validation data, so the best model follows the training loss. "
            "Set --valid_data_path or --valid_fraction."
        )
