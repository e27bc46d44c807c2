"""What makes members differ: seeds, frames, and their initial weights or the noise on them.

All of it follows from the run's seed and the member's number, and none of it from a rank.
"""

import copy
import dataclasses
from pathlib import Path

import numpy as np
import torch

from mpi_train.config.population import DEFAULT_MEMBER_NOISE
from mpi_train.config.resolved import Settings
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.errors import InputError
from mpi_train.files import BEST_MODEL
from mpi_train.inference.committee import committee_size
from mpi_train.model.potential import Potential, parameters_of
from mpi_train.records import Floats
from mpi_train.run_folder.moved_models import find_starting_members
from mpi_train.startup.sample import sample_within
from mpi_train.startup.starting_model import Calibration
from mpi_train.step.state import choose_trained
from mpi_train.tables import Row
from mpi_train.training.epochs import scoring_loss
from mpi_train.training.setup import Setup

SAMPLE_EDGES, FEWEST_FRAMES = 10_000, 2
TRIAL_NOISE, LARGEST_NOISE = 0.01, 0.3  # relative to a weight matrix's RMS
LEAST_ERROR = 0.02  # eV/Å. A start that fits the data already must still give unlike members.


def members_to_continue(config: TrainConfig) -> int:
    """Of the committee that a new committee starts from, or 0."""
    if config.population_mode != "committee" or not config.load_model_path:
        return 0
    return committee_size(Path(config.load_model_path).expanduser())


def seed_of(member: int, seed: int) -> int:
    """Member 0 has the run's seed. The others' are unrelated to those of a run with the next."""
    drawn = int(np.random.RandomState([seed, member, 3]).randint(2**32, dtype=np.int64))
    return drawn if member else seed


def frames_of(member: int, settings: Settings, train: Subset) -> Subset:
    if settings.population_mode != "committee" or not settings.resample:
        return train
    random = np.random.RandomState([settings.seed, member, 4])
    return Subset(train.dataset, np.sort(random.choice(train.rows, len(train.rows))))


def initial_model(member: int, setup: Setup) -> Potential:
    """The run's start, or new weights of the member's own. Collective."""
    config, model = setup.config, setup.starting_model()
    if member and config.population_mode == "committee" and config.from_scratch:
        own = dataclasses.replace(config, seed=seed_of(member, config.seed))
        calibration = Calibration(setup.session.world, setup.device, own)
        model = calibration.other_new_model(setup.splits, model)
    return model.to(getattr(torch, config.dtype))


class MemberStarts:
    """Gives a fine-tuned committee's members their own models, or noise. All collective."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.world, config = setup, setup.session.world, setup.config
        self._is_tuned = config.population_mode == "committee" and not config.from_scratch
        self._source = []
        if self._is_tuned:
            start = config.load_model_path, setup.origin.identity.digests["load_model_path"]
            self._source = self.world.from_root(lambda: find_starting_members(*start))
        if self._source:
            logger.info(f"Members start from the {len(self._source)} of {config.load_model_path}")

    def take_own_weights(self, member: int, model: Potential) -> Row | None:
        """Turns the run's start into the member's. Returns its errors, if it is another model."""
        if not self._source:
            return None
        path = self._source[member % len(self._source)]
        own, best = map(self.setup.shared_model, (path, path.parents[2] / BEST_MODEL))
        choose_trained(model, self.setup.settings)
        parts = zip(model.roles().values(), *map(parameters_of, (model, own, best)), strict=True)
        with torch.no_grad():
            for role, parameter, of_own, of_best in parts:
                # The run's start is the best member, after its scales were adapted to the data.
                if role.part not in ("scale", "shift"):
                    if not parameter.requires_grad and not torch.equal(of_own, of_best):
                        raise InputError(
                            "The members differ in the blocks that --freeze_blocks would hold. "
                            f"Leave it out, or start from {path.parents[2] / BEST_MODEL} alone."
                        )
                    parameter.copy_(of_own)
                elif parameter.requires_grad:
                    parameter.add_((of_own - of_best).to(parameter.dtype))
        model.reference_energies += own.reference_energies - best.reference_energies
        return self._errors_of(model)

    def noise_for(self, member: int, model: Potential) -> dict[str, torch.Tensor]:
        """For a member that shares its start with an earlier one, by parameter name.

        The noise is in the readout, from which training removes it wherever there is data. It is
        scaled to move the forces by --member_noise times their error.
        """
        config, train = self.setup.config, self.setup.splits.train
        part = DEFAULT_MEMBER_NOISE if config.member_noise is None else config.member_noise
        if not (self._is_tuned and part) or member < max(len(self._source), 1):
            return {}
        random, noise = np.random.RandomState([config.seed, member, 7]), {}
        tried, roles = copy.deepcopy(model), model.roles()
        with torch.no_grad():
            for name, weight in tried.named_parameters():
                if roles[name].part == "readout" and roles[name].is_matrix:
                    drawn = torch.from_numpy(random.standard_normal(weight.shape)).to(weight.dtype)
                    noise[name] = drawn * weight.square().mean().sqrt()
                    weight.add_(TRIAL_NOISE * noise[name])
        labelled = train.having("forces")
        frames = Subset(train.dataset, labelled if len(labelled) else train.rows)
        sample = sample_within(frames, SAMPLE_EDGES, FEWEST_FRAMES)
        before, after = (self._forces(own, sample) for own in (model, tried))
        data = sample.dataset
        errors = (before - data.forces[data.atoms_of(sample.rows)])[
            data.has_force_label(sample.rows)
        ]
        wanted = TRIAL_NOISE * part * max(_rms(errors), LEAST_ERROR)
        size = wanted / max(_rms(after - before), wanted / LARGEST_NOISE)
        size = float(f"{size:.2g}")  # so that the rank count's rounding changes nothing
        return {name: size * values for name, values in noise.items()}

    def _forces(self, model: Potential, frames: Subset) -> Floats:
        predicted = self.setup.evaluator_of(model).predict_together(self.world, frames)
        return self.world.broadcast(predicted.forces)

    def _errors_of(self, model: Potential) -> Row:
        splits, loss = self.setup.splits, scoring_loss(self.setup.settings)
        name, frames = ("valid", splits.valid) if splits.valid else ("train", splits.train)
        errors = self.setup.evaluator_of(model).score(self.world, frames, loss)
        return {f"{name}_{key}": value for key, value in errors.items()}


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.square(values).mean())) if values.size else 0.0
