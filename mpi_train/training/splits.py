"""The training, validation and test sets of a run."""

import dataclasses
from typing import NamedTuple

import numpy as np
from loguru import logger

from mpi_train.config.reading import ReadOptions
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Dataset, Subset
from mpi_train.data.loading import DataLoader, LoadedData
from mpi_train.data.summary import describe, report_notes, report_overlap, symbols
from mpi_train.errors import InputError
from mpi_train.training.replay import Replay


class Splits(NamedTuple):
    train: Subset
    isolated_atoms: Subset  # of the training files
    valid: Subset | None
    test: Subset | None
    digests: dict[str, str | None]  # by option, of the files that decide the run's result
    general: Subset | None = None  # --replay_data_path, as it was read
    replay: Replay | None = None  # once the starting model has labelled that

    @property
    def stepped_on(self) -> Dataset:
        """The data set whose rows make up the batches."""
        return self.replay.mixed if self.replay else self.train.dataset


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
    _require_labels(train, config)
    if valid is not None:
        _require_a_score(valid, config)

    lone = np.flatnonzero(train.dataset.isolated_atom)
    digests = {
        name: loaded[name].digest if name in loaded else None
        for name in ("train_data_path", "valid_data_path", "replay_data_path")
    }
    test, general = subsets.get("test_data_path"), subsets.get("replay_data_path")
    if general is not None and len(general.rows) < 2:
        raise InputError("--replay_data_path has one frame. Give many, of varied composition.")
    splits = Splits(train, Subset(train.dataset, lone), valid, test, digests, general)
    loader.world.on_root(lambda: _report(splits, loaded))
    return splits


def _usable(data: LoadedData, option: str, is_root: bool) -> Subset:
    if is_root:
        report_notes(data.notes)
    rows = np.flatnonzero(~data.dataset.isolated_atom)
    if not len(rows):
        left = "isolated atoms alone" if len(data.dataset) else "no frame that can be used"
        raise InputError(f"--{option} has {left}. Add files with labelled structures.")
    return Subset(data.dataset, rows)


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
        logger.info(
            f"Isolated atoms serve the reference energies, and are not trained on: {elements}"
        )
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
    if splits.general is not None:
        logger.info(describe("Replay data", splits.general, loaded["replay_data_path"].notes))
    if splits.valid is None:
        logger.warning(
            "No validation data, so the best model follows the training loss. "
            "Set --valid_data_path or --valid_fraction."
        )
