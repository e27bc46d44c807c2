"""The training, validation and test sets of a run."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from mpi_train.config.accept import Doubts
from mpi_train.config.reading import ReadOptions
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.data.distributed_read import GraphBuilder
from mpi_train.data.loading import DataLoader, LoadedData
from mpi_train.data.readers import Needs
from mpi_train.data.readers.labels import HEAD
from mpi_train.data.readers.levels import conflict
from mpi_train.data.summary import describe, name_frames, report_notes, report_overlap, symbols
from mpi_train.errors import InputError
from mpi_train.liveness import excused_wait
from mpi_train.model.potential import Shape
from mpi_train.model.record import TrainingRecord, require_seen_elements
from mpi_train.parallel.world import World
from mpi_train.records import LABELS, Flags, Integers
from mpi_train.startup.frame_list import TRAINING, VALIDATION, FrameList, also_held_out, draw_uses
from mpi_train.startup.holding_out import count_for, hold_out, usual_count
from mpi_train.startup.labels.offsets import OFFSET_MEND
from mpi_train.startup.labels.outliers import largest_forces
from mpi_train.startup.labels.review import Review
from mpi_train.startup.recipe.defaults import chooses_length

FITTED = ("train_data_path", "valid_data_path")
HEAD_MEND = "Choose one with --head, or pass --offset_per_file."


class Splits(NamedTuple):
    train: Subset
    isolated_atoms: Subset  # of the training files; after the review, those to reproduce
    valid: Subset | None
    test: Subset | None
    digests: dict[str, str | None]  # by option, of the files that decide the run's result
    replay: Subset | None = None
    review: Review = Review()  # with what the summary lists as accepted, and its warnings
    frame_lists: Mapping[str, FrameList] = MappingProxyType({})  # by option
    checksums: Mapping[str, str] = MappingProxyType({})  # each file's SHA-256, by path

    @property
    def is_drawn(self) -> bool:
        """Whether there are validation frames, and they are of the training files."""
        return self.valid is not None and self.digests["valid_data_path"] is None

    def by_option(self) -> list[tuple[str, Subset]]:
        """The training and validation frames, each with the option whose files have them."""
        option = "train_data_path" if self.is_drawn else "valid_data_path"
        return [("train_data_path", self.train), *([(option, self.valid)] if self.valid else [])]

    def reviewed(self, review: Review) -> "Splits":
        datasets = {name: review.applied_to(own.dataset, name) for name, own in self.by_option()}
        train, *valid = (Subset(datasets[name], own.rows) for name, own in self.by_option())
        atoms = Subset(train.dataset, np.array(review.isolated_atoms, np.int64))
        return self._replace(
            train=train, valid=next(iter(valid), None), isolated_atoms=atoms, review=review
        )

    def frame_numbers(self) -> dict[str, dict[str, list[int]]]:
        """By set and file."""
        listed: dict[str, dict[str, list[int]]] = {}
        for name, (_, (data, rows)) in zip(("train", "valid"), self.by_option(), strict=False):
            files = listed[name] = {}
            for path, frame, _ in data.place[rows].tolist():
                files.setdefault(data.texts[path], []).append(frame)
        return listed


def trained_labels(config: TrainConfig) -> tuple[str, ...]:
    return tuple(label for label, ratio in zip(LABELS, config.loss_ratios, strict=True) if ratio)


def loader_for(
    world: World, config: TrainConfig, shape: Shape, between_rounds: Callable[[], None]
) -> DataLoader:
    graphs = GraphBuilder(shape.cutoff, shape.max_z, True, config.skip_bad_frames)
    return DataLoader(world, config, graphs, config.cache_path, between_rounds)


def load_splits(loader: DataLoader, config: TrainConfig) -> Splits:
    """Reads and splits a new run's data. Its review is not yet applied. Collective."""
    world, loaded, doubts = loader.world, load_data(loader, config, {}), Doubts(config.accept)
    world.on_root(lambda: judge_reading(loaded, config, doubts))
    sets = {name: _labelled(loaded, name) for name in (*FITTED, "test_data_path") if name in loaded}
    train, *others = sets.values()
    held_out = also_held_out(train, others)
    fitted = {name: sets[name] for name in FITTED if name in sets}
    uses = draw_uses(fitted, held_out, lambda frames: _validation_rows(frames, config))
    return splits_by_use(
        world, loaded, config, uses, Review(also_held_out=held_out.tolist()), doubts
    )


def _validation_rows(train: Subset, config: TrainConfig) -> Integers:
    is_pbt, frames = config.population_mode == "pbt", len(train.rows)
    if config.valid_fraction:
        count = count_for(config.valid_fraction, frames)
    elif config.valid_data_path or not (chooses_length(config) or is_pbt):
        count = 0
    else:
        count = usual_count(frames)
    rows = hold_out(train, count, config.seed)
    if not len(rows) and not config.valid_data_path and (config.valid_fraction or is_pbt):
        raise InputError(
            "No frame can be held out for validation: they are too few, or each has an element "
            "that no other has. Add frames, or give --valid_data_path instead."
        )
    return rows


@excused_wait()
def load_data(
    loader: DataLoader, config: TrainConfig, unread: Mapping[str, list[int]]
) -> dict[str, LoadedData]:
    """Reads each option's files. `unread` is as in a Review. Collective."""
    loader = dataclasses.replace(loader, needs=Needs(trained_labels(config)))
    loaded = {
        name: loader.load(patterns, name == "train_data_path", unread.get(name, ()))
        for name in ("train_data_path", "valid_data_path", "test_data_path")
        if (patterns := getattr(config, name))
    }
    if config.replay_data_path:
        graphs = dataclasses.replace(loader.graphs, needs_labels=False)
        # It comes from elsewhere, so the flags for the user's own keys and units do not apply.
        usual = ReadOptions(skip_bad_frames=config.skip_bad_frames)
        for_replay = dataclasses.replace(loader, options=usual, graphs=graphs, needs=Needs(()))
        loaded["replay_data_path"] = for_replay.load(
            config.replay_data_path, False, unread.get("replay_data_path", ())
        )
    return loaded


def digests_of(loaded: dict[str, LoadedData]) -> dict[str, str | None]:
    """The test data may change."""
    names = (*FITTED, "replay_data_path")
    return {name: loaded[name].digest if name in loaded else None for name in names}


@excused_wait()
def splits_by_use(
    world: World,
    loaded: dict[str, LoadedData],
    config: TrainConfig,
    uses: dict[str, Integers],
    review: Review,
    doubts: Doubts,
) -> Splits:
    """Forms the sets. `uses` are by option, as in a FrameList. Collective."""

    def chosen(option: str, use: int, name: str) -> Subset:
        frames = _labelled(loaded, option, uses[option] == use)
        if config.max_force is None:
            return frames
        return _within_force_limit(frames, config.max_force, name, world.is_root)

    data, valid = loaded["train_data_path"].dataset, None
    train = chosen("train_data_path", TRAINING, "training")
    option = "valid_data_path" if "valid_data_path" in loaded else "train_data_path"
    # A stored run goes on even if its validation labels have all turned out to be none.
    if loaded[option].dataset.has_label[uses[option] == VALIDATION].any():
        valid = chosen(option, VALIDATION, "validation")
    splits = Splits(
        train,
        Subset(data, np.flatnonzero(data.isolated_atom & data.has_label.any(axis=1))),
        valid,
        _labelled(loaded, "test_data_path") if "test_data_path" in loaded else None,
        digests_of(loaded),
        _replay(loaded["replay_data_path"]) if "replay_data_path" in loaded else None,
        review,
        {name: FrameList.of(loaded[name].dataset, use) for name, use in uses.items()},
        {path: own for data in loaded.values() for path, own in data.checksums.items()},
    )
    require_scores(splits, config)
    world.on_root(lambda: _report(splits, loaded, doubts))
    accepted, warnings = world.broadcast((doubts.accepted, doubts.warnings))
    return splits._replace(review=dataclasses.replace(review, accepted=accepted, warnings=warnings))


def _replay(data: LoadedData) -> Subset:
    rows = np.flatnonzero(~data.dataset.isolated_atom)
    if len(rows) < 2:
        count = "one frame" if len(rows) else "no frame that can be used"
        raise InputError(f"--replay_data_path has {count}. Give many, of varied composition.")
    return Subset(data.dataset, rows)


def require_scores(splits: Splits, config: TrainConfig) -> None:
    _require_labels(splits.train, config)
    if splits.valid is not None:
        _require_a_score(splits.valid, config)


def require_seen_in_held_out(splits: Splits, start: TrainingRecord, doubts: Doubts) -> None:
    """Errors on an element that the model never saw would say nothing, and choose the model."""
    if start.known_elements is None:
        return
    seen = {*start.known_elements, *splits.train.elements().tolist()}
    record = TrainingRecord(known_elements=tuple(sorted(seen)), types=start.types)
    # What --valid_fraction draws is no fault of the user's, and has a warning of its own.
    for subset in (splits.valid if splits.digests["valid_data_path"] else None, splits.test):
        if subset is not None and (unseen := record.unseen(subset.elements())):
            data, atoms = subset.dataset, subset.dataset.atoms_of(subset.rows)
            first = subset.rows[data.owners(subset.rows)[np.isin(data.numbers[atoms], unseen)][0]]
            numbers = data.numbers[data.atoms_of(np.array([first]))]
            require_seen_elements(record, numbers, str(data.origin(first)), doubts)


def judge_reading(loaded: dict[str, LoadedData], config: TrainConfig, doubts: Doubts) -> None:
    found = [
        (name, *doubt) for data in loaded.values() for name, doubt in data.notes.doubts.items()
    ]
    fitted = [loaded[name] for name in FITTED if name in loaded]
    pairs = itertools.combinations([level for data in fitted for level in data.notes.levels], 2)
    mixed = next(filter(None, itertools.starmap(conflict, pairs)), None)
    if mixed and config.include_energy and not config.offset_per_file:
        cause = f"The data mixes levels of theory: {mixed.in_words}."
        found.append(("mixed_settings", cause, HEAD_MEND if mixed.setting == HEAD else OFFSET_MEND))
    for data in loaded.values():
        report_notes(data.notes, doubts)
    for name, cause, mend in found:
        doubts.refuse(name, cause, mend)


def _labelled(loaded: dict[str, LoadedData], option: str, among: Flags | bool = True) -> Subset:
    data = loaded[option]
    dataset = data.dataset
    rows = np.flatnonzero(among & dataset.has_label.any(axis=1) & ~dataset.isolated_atom)
    if not len(rows):
        is_lone = len(dataset) and dataset.isolated_atom.all()
        left = "isolated atoms alone" if is_lone else "no labels, so no frame that can be used"
        reasons = "".join(f"\n  Left out: {reason}" for reason in list(data.notes.left_out)[:3])
        raise InputError(f"--{option} has {left}. Add files with labelled structures.{reasons}")
    return Subset(dataset, rows)


def _within_force_limit(subset: Subset, limit: float, name: str, is_root: bool) -> Subset:
    data, rows = subset
    is_beyond = largest_forces(subset) > limit
    if is_beyond.all():
        raise InputError(f"--max_force {limit:g} leaves no {name} frame. Raise it.")
    if is_beyond.any() and is_root:
        frames = name_frames([data.origin(row) for row in rows[is_beyond]])
        logger.info(f"--max_force leaves out {is_beyond.sum():,} {name} frames: {frames}")
    return Subset(data, rows[~is_beyond])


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


def _report(splits: Splits, loaded: dict[str, LoadedData], doubts: Doubts) -> None:
    logger.info(describe("Training data", splits.train, loaded["train_data_path"].notes))
    if rows := splits.review.also_held_out:
        logger.info(
            f"{len(rows):,} frames of the training files are validation or test frames too, and "
            f"are not trained on, as {splits.train.dataset.origin(rows[0])}"
        )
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
        report_overlap(splits.train, subset, name, doubts)
        if data and data.dataset.isolated_atom.any():
            logger.info(f"The {name} data's isolated atoms are not scored.")
    if splits.replay is not None:
        logger.info(describe("Replay data", splits.replay, loaded["replay_data_path"].notes))
