"""The model that a new run starts from: loaded or made on rank 0, adapted, and sent to all."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpi_train.config.accept import Doubts
from mpi_train.config.option import in_words
from mpi_train.config.references import reference_choice
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device
from mpi_train.errors import InputError
from mpi_train.inference.distributed import broadcast_model
from mpi_train.inference.evaluator import Evaluator, Predicted, evaluator_on
from mpi_train.model.files import kind_of_model
from mpi_train.model.potential import Potential, given_shape
from mpi_train.model.pretrained import RELEASE_SHA256
from mpi_train.model.record import TrainingRecord
from mpi_train.parallel.world import World
from mpi_train.records import Floats
from mpi_train.startup.labels.offsets import check_offsets
from mpi_train.startup.labels.outliers import without_large_forces
from mpi_train.startup.labels.review import (
    Judged,
    Review,
    energy_errors,
    offsets_for,
    review_frames,
    with_offsets,
)
from mpi_train.startup.labels.slopes import check_label_scales
from mpi_train.startup.references.adaptation import Evidence, adapt_references
from mpi_train.startup.references.compositions import Compositions
from mpi_train.startup.references.isolated_atoms import atomic_numbers_of, usable_atoms
from mpi_train.startup.references.recording import with_round
from mpi_train.startup.references.refit import fit_per_element, with_energy
from mpi_train.startup.references.renormalization import re_normalize, require_no_ruin
from mpi_train.startup.references.residuals import Residuals, measure_residuals, require_finite
from mpi_train.startup.sample import MOST_FRAMES, MOST_FRAMES_FOR_NEW_WEIGHTS, draw_sample
from mpi_train.startup.splits import (
    Splits,
    require_scores,
    require_seen_in_held_out,
    trained_labels,
)

MOST_VALIDATION_FRAMES = 64  # whose signs and units are checked
Sampled = tuple[Subset, Predicted]  # some frames, and on the root, their predictions


def require_matching_options(config: TrainConfig, loaded: Potential) -> None:
    """Refuses options that do not fit the model in --load_model_path."""
    if config.model not in (None, kind := kind_of_model(loaded)):
        raise InputError(
            f"--model is {config.model}, but {config.load_model_path} is of the kind {kind}. Leave "
            "one out. To turn a model into another kind, use `distill`."
        )
    blocks = 1 + max(role.block for role in loaded.roles().values())
    if config.freeze_blocks > blocks:
        raise InputError(
            f"--freeze_blocks is {config.freeze_blocks}, but {config.load_model_path} has "
            f"{blocks} blocks. With that many frozen, the readout alone is trained."
        )
    for name, value in given_shape(config).items():
        own = getattr(loaded.shape, name, None)
        # A NEP may lose types, and its file may have gained a neuron for the reference energies.
        if name != "types" and value not in (own, getattr(loaded.shape, f"trained_{name}", own)):
            raise InputError(
                f"--{name} {in_words(value)} differs from the {in_words(own)} that "
                f"{config.load_model_path} was trained with. Leave it out of the flags and of "
                f"mpi_train.toml{' and nep.in' * (kind == 'nep')}, or train new weights with "
                "--from_scratch."
            )


class Calibration(NamedTuple):
    """The work before a new run's first step. Methods are collective unless they say otherwise."""

    world: World
    device: Device
    config: TrainConfig
    between_rounds: Callable[[], None] = lambda: None  # may raise, on all ranks, to stop

    def starting_model(
        self, splits: Splits, start: Potential, doubts: Doubts
    ) -> tuple[Potential, Splits]:
        """Reviews the labels against `start`, and fits a copy of it to them, on the CPU.

        `doubts` matters on the root only.
        """
        world, config = self.world, self.config
        model = copy.deepcopy(start)
        world.on_root(lambda: require_seen_in_held_out(splits, model.record, doubts))
        evaluator = self._evaluator(model)
        judged, samples = self._judged(splits, None if config.from_scratch else evaluator)
        sampled = samples[0] if samples else self._sampled(evaluator, splits.train)
        # A wrong unit comes first, as it would show as outliers and offsets too.
        world.on_root(lambda: self._check_scales(model, samples, doubts))
        offsets = world.from_root(lambda: self._offsets(judged, model, doubts))
        judged = world.on_root(lambda: [with_offsets(each, offsets) for each in judged]) or judged
        review = world.from_root(lambda: self._review(judged, model, splits, offsets, doubts))
        reviewed = splits.reviewed(review)
        require_scores(reviewed, config)
        residuals = None if config.from_scratch else judged[0].residuals
        sampled = Subset(reviewed.train.dataset, sampled[0].rows), sampled[1]
        if review.energy_outliers:  # the sample must have sound energies of each element
            sampled = self._sampled(evaluator, reviewed.train)
        adapted = self._adapted(model, evaluator, reviewed, sampled, residuals, doubts)
        review = dataclasses.replace(review, accepted=doubts.accepted, warnings=doubts.warnings)
        return adapted, reviewed._replace(review=world.broadcast(review))

    def suited(self, model: Potential, train: Subset) -> Potential:
        """With what a model of its kind takes from the training frames."""

        def suit() -> Potential:
            sample = draw_sample(without_large_forces(train), MOST_FRAMES_FOR_NEW_WEIGHTS)
            return model.suited_to(train, sample, self.config)

        suited = self.world.on_root(suit)
        if self.world.broadcast(suited is model):
            return model
        return broadcast_model(self.world, lambda: suited)

    def new_model(self, like: Potential, train: Subset) -> Potential:
        """With new weights, and the shape of `like`."""

        def draw() -> Potential:
            sample = self._sample(without_large_forces(train))
            model = like.with_new_weights(sample, self.config.seed)
            model.record = TrainingRecord(known_elements=())
            return model

        return broadcast_model(self.world, draw)

    def other_new_model(self, splits: Splits, like: Potential) -> Potential:
        """For another member of a run whose frames have been reviewed."""
        model = self.new_model(like, splits.train)
        evaluator = self._evaluator(model)
        sampled = self._sampled(evaluator, splits.train)
        return self._adapted(model, evaluator, splits, sampled, None, Doubts(()))

    def _shared_sample(self, frames: Subset, most_frames: int | None = None) -> Subset:
        rows = self.world.from_root(
            lambda: self._sample(without_large_forces(frames), most_frames).rows
        )
        return Subset(frames.dataset, rows)

    def _sampled(self, evaluator: Evaluator, frames: Subset) -> Sampled:
        sample = self._shared_sample(frames)
        predicted = evaluator.predict_together(self.world, sample)
        self.world.on_root(lambda: require_finite(sample, predicted))
        return sample, predicted

    def _adapted(
        self,
        model: Potential,
        evaluator: Evaluator,
        splits: Splits,
        sampled: Sampled,
        residuals: Residuals | None,
        doubts: Doubts,
    ) -> Potential:
        """`residuals` are of the training frames, and None for new weights."""
        world, config, train = self.world, self.config, splits.train
        (sample, predicted), atoms = sampled, splits.isolated_atoms
        of_atoms = evaluator.predict_together(world, atoms)

        def on_root() -> Potential:
            labelled, size = with_energy(without_large_forces(train)), len(model.reference_energies)
            if residuals is None:
                per_atom = _estimated_residuals(labelled, sample, predicted, size)
            else:
                per_atom = residuals.energy[np.isin(train.rows, labelled.rows)]
            missed = atoms.dataset.energy[atoms.rows] - of_atoms.energy
            by_number = dict(zip(atomic_numbers_of(atoms).tolist(), missed.tolist(), strict=True))
            evidence = Evidence(Compositions.of(labelled, size), per_atom, by_number)
            self._adapt(model, splits, evidence, doubts)
            return model

        adapted = broadcast_model(world, on_root)
        if config.re_normalize and not config.from_scratch:
            after = self._evaluator(adapted).predict_together(world, sample)
            size = len(model.reference_energies)
            world.on_root(lambda: require_no_ruin(sample, predicted, after, size, doubts))
        return adapted

    def _evaluator(self, model: Potential) -> Evaluator:
        return self.world.each(lambda: evaluator_on(self.device, copy.deepcopy(model), self.config))

    def _judged(
        self, splits: Splits, evaluator: Evaluator | None
    ) -> tuple[list[Judged], list[Sampled]]:
        """The training frames come first. With `evaluator`, also a sample for each option."""
        sets, samples = list[Judged](), list[Sampled]()
        for option, frames in splits.by_option():
            sample = Subset(frames.dataset, frames.rows[:0])
            if is_sampled := evaluator and all(option != own.option for own in sets):
                sample = self._shared_sample(frames, MOST_VALIDATION_FRAMES if sets else None)
            residuals, predicted = measure_residuals(
                self.world, evaluator, frames, sample.rows, self.between_rounds
            )
            sets.append(Judged(option, frames, residuals))
            if is_sampled:
                samples.append((sample, predicted))
        return sets, samples

    # The rest runs on the root alone.

    def _check_scales(self, model: Potential, samples: list[Sampled], doubts: Doubts) -> None:
        is_general, labels = _is_general(model), trained_labels(self.config)
        for sample, predicted in samples:
            check_label_scales(sample, predicted, is_general, labels, self.config, doubts)

    def _sample(self, train: Subset, most_frames: int | None = None) -> Subset:
        # A small sample could miss the few frames that have a label.
        is_small = self.config.from_scratch and train.dataset.has_label[train.rows, :2].all()
        usual = MOST_FRAMES_FOR_NEW_WEIGHTS if is_small else MOST_FRAMES
        return draw_sample(train, most_frames or usual)

    def _offsets(
        self, judged: list[Judged], model: Potential, doubts: Doubts
    ) -> dict[str, list[Any]]:
        size = len(model.reference_energies)
        if self.config.include_energy and self.config.offset_per_file:
            return offsets_for(judged, size, _is_general(model), doubts)
        if self.config.include_energy and "mixed_settings" not in doubts.accepted:
            check_offsets(list(map(energy_errors, judged)), size, doubts)
        return {}

    def _review(
        self,
        judged: list[Judged],
        model: Potential,
        splits: Splits,
        offsets: dict[str, list[Any]],
        doubts: Doubts,
    ) -> Review:
        config = self.config
        review = review_frames(judged, model, not config.from_scratch, doubts)
        review.offsets, review.also_held_out = offsets, splits.review.also_held_out
        if reference_choice(config.reference_energies).refits and not config.re_normalize:
            train, size = splits.reviewed(review).train, len(model.reference_energies)
            atoms = usable_atoms(
                Subset(train.dataset, splits.isolated_atoms.rows), train, size, doubts
            )
            review.isolated_atoms = atoms.rows.tolist()
        elif len(splits.isolated_atoms.rows):
            doubts.warn(
                "Isolated atoms are not used without the refit of the reference energies. "
                "--keep_isolated_atoms trains on them like other frames."
            )
        return review

    def _adapt(self, model: Potential, splits: Splits, evidence: Evidence, doubts: Doubts) -> None:
        config, before = self.config, model.reference_energies
        if config.re_normalize:
            re_normalize(model, config, splits.train)
        else:
            choice = reference_choice(config.reference_energies)
            if model.record.fitted_compositions and not config.include_energy:
                choice = choice._replace(refits=False)  # unused labels must not undo a round
            adapt_references(model, evidence, choice, config.from_scratch, doubts)
        change = model.reference_energies - before
        model.record = with_round(model.record, splits.train, change, config.include_energy)


def _is_general(model: Potential) -> bool:
    """A model without a record may be a weak one from scratch, so only the start's hash tells."""
    return any(digest in RELEASE_SHA256 for _, digest in model.record.started_from[:1])


def _estimated_residuals(
    labelled: Subset, sample: Subset, predicted: Predicted, size: int
) -> Floats:
    """eV/atom. New weights are run on a sample only, since the first steps change them anyway."""
    data, rows = labelled
    energies = data.sum_by_element(rows, fit_per_element(sample, predicted.energy, np.zeros(size)))
    energies[np.isin(rows, sample.rows)] = predicted.energy[np.isin(sample.rows, rows)]
    return (data.energy[rows] - energies) / data.atom_count[rows]
