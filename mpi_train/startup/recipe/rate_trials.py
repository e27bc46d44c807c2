"""A fine-tuning's trials of the learning rate: short runs from the start, on held-out frames.

Teams of ranks take them side by side. No team spans hosts, so the trials do not use the link.
"""

import copy
import dataclasses
import math
from collections.abc import Callable

import numpy as np

from mpi_train.config.resolved import Settings, resolve
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.errors import Diverged
from mpi_train.inference.evaluator import Evaluator
from mpi_train.loss import Loss
from mpi_train.model.record import DRIFT_LIMIT
from mpi_train.optim.flat import StateTensors
from mpi_train.parallel.world import World
from mpi_train.records import Integers
from mpi_train.startup.drift import SAFE_DRIFT, DriftProbe
from mpi_train.startup.holding_out import hold_out, usual_count
from mpi_train.startup.labels.outliers import without_large_forces
from mpi_train.startup.recipe import defaults
from mpi_train.startup.recipe.choice import Measured, choose_recipe
from mpi_train.startup.recipe.learning_rate import Rate
from mpi_train.startup.recipe.rate_search import POWERS, Outcome, Outcomes, RateSearch
from mpi_train.startup.recipe.soap_settings import highest_sharp_rate
from mpi_train.startup.sample import sample_of
from mpi_train.startup.splits import Splits
from mpi_train.step.build import StepOptions, build_step
from mpi_train.step.state import TrainingState
from mpi_train.step.synchronous import Requests
from mpi_train.step.timer import StepTimer
from mpi_train.tables import format_table

TRIAL_PART = 1 / 12  # of the run's steps. Most runs take three trials.
TRIAL_STEPS = range(8, 49)


class RateTrials:
    """It spoils the weights of `start`. All methods are collective."""

    def __init__(
        self,
        world: World,
        start: Evaluator,
        config: TrainConfig,
        options: StepOptions,
        splits: Splits,
        between_rounds: Callable[[], None],
    ) -> None:
        self.world, self.evaluator, self.config, self.options = world, start, config, options
        self._whole, self._between_rounds = splits.train, between_rounds

        def usual(frames: Subset) -> Subset:  # so that one crashed frame cannot set the rate
            return Subset(
                frames.dataset, world.from_root(lambda: without_large_forces(frames).rows)
            )

        valid = splits.valid and usual(splits.valid)
        self._train, self._held_out = _frames(usual(splits.train), valid, config.seed)
        self._drift = DriftProbe.of_start(world, start)
        self._loss = Loss(config.loss_ratios, config.huber_delta)
        errors = start.score(world, self._held_out, self._loss)
        self._metric = self._loss.steadiest_metric(errors)
        self._start_error = errors[self._metric]
        self._team_number = _team_number(world, 3 if config.lr is None else 1)
        self._team = world.team(self._team_number)

    def prepare(self, whitening: StateTensors, is_sharp: bool = False) -> None:
        """For trials with these steps. Earlier outcomes no longer count."""
        measured = Measured(is_sharp=is_sharp, earlier_drift=self.evaluator.model.record.drift)
        recipe = choose_recipe(self.config, self._whole, measured)
        run = resolve(self.config, recipe, len(self._whole.rows))
        settings = _trial_settings(run, self.config, self._train)
        if self._metric == "loss":  # so it must be trained on the one that judges it
            settings = dataclasses.replace(settings, energy_huber_delta=self._loss.huber_delta)
        self._search = RateSearch(
            settings.lr, self._start_error, _highest_drift(run, settings), self._metric
        )
        if is_sharp:
            highest = highest_sharp_rate(self.config, self._whole) / settings.lr
            self._search = self._search._replace(highest_power=math.log(highest, 3))
        self._outcomes: dict[int, Outcome] = {}
        model, timer = self.evaluator.model, StepTimer(self.evaluator.micro_batches.device)
        self._state = self.world.each(
            lambda: TrainingState(model, settings, self._train, whitening)
        )
        self._start = copy.deepcopy(self._state.snapshot(hosts=[]))
        parts = self._train, self.evaluator, timer, self.options
        self._steps = self.world.each(
            lambda: build_step(self._team, self._state, *parts), in_teams=True
        )

    def halves_the_error(self) -> bool:
        """At the first rate. If so, the start is wrong about all of the data alike."""
        logger.info(f"Trying how much {self._state.settings.steps_per_epoch} steps gain")
        self._try(0)
        return self._outcomes[0].error < self._start_error / 2

    def best_rate(self) -> Rate:
        search = self._search
        logger.info(f"Trying learning rates, for {self._state.settings.steps_per_epoch} steps each")
        while (needed := search.walk(self._outcomes)[1]) is not None:
            self._try(needed)
        walked, _ = search.walk(self._outcomes)
        logger.info(_table(search, walked, len(self._held_out.rows)))
        return search.choice(walked)

    def _try(self, needed: int) -> None:
        """Other teams try the rates that may be needed next."""
        others = [own for own in POWERS if own != needed and own not in self._outcomes]
        own = [needed, *others][self._team_number : self._team_number + 1]
        found = self.world.each(
            lambda: {power: self._outcome_of(power) for power in own}, in_teams=True
        )
        for outcomes in self.world.all_gather(found):
            self._outcomes |= outcomes
        self._between_rounds()

    def _outcome_of(self, power: int) -> Outcome:
        """Collective in the team."""
        team, state = self._team, self._state
        state.progress.lr_factor = self._search.rate_of(power) / state.settings.lr
        try:
            with logger.quietly():  # a step that a trial skips is none of the run's
                for _ in self._steps.take(_batches(self._train, state.settings), Requests):
                    team.each(self.options.between_micro_batches)
            with state.flat.replaced_by(state.optimizer.averaged_weights):
                error = self.evaluator.score(team, self._held_out, self._loss)[self._metric]
                drift = self._drift.measure(team, self.evaluator).forces
        except Diverged:
            error = drift = math.inf
        state.restore(self._start)
        return Outcome(error, drift) if math.isfinite(error) else Outcome(math.inf, math.inf)


def _highest_drift(run: Settings, trial: Settings) -> float:
    """In eV/Å after a trial. Drift grows with the root of the steps."""
    if not run.keep_general:
        return math.inf
    of_the_run = run.drift_target or SAFE_DRIFT
    # The pull undoes a small excess more cheaply than a lower rate, but needs epochs to act in.
    if run.drift_target and run.epochs > 2:
        of_the_run *= DRIFT_LIMIT / SAFE_DRIFT
    return of_the_run * math.sqrt(trial.steps_per_epoch / (run.epochs * run.steps_per_epoch))


def _batches(train: Subset, settings: Settings) -> list[Integers]:
    random, batches = np.random.RandomState([settings.seed, 8]), list[Integers]()
    count = len(train.rows) // settings.batch_size
    while len(batches) < settings.steps_per_epoch:
        batches += np.split(random.permutation(train.rows)[: count * settings.batch_size], count)
    return batches[: settings.steps_per_epoch]


def _frames(train: Subset, valid: Subset | None, seed: int) -> tuple[Subset, Subset]:
    """Those to train on and those to judge by. A handful of frames must serve as both."""
    if valid is not None:
        return train, sample_of(valid)
    rows = hold_out(train, usual_count(len(train.rows)), seed)
    if not len(rows):
        return train, sample_of(train)
    held_out = sample_of(Subset(train.dataset, rows))
    return Subset(train.dataset, np.setdiff1d(train.rows, held_out.rows)), held_out


def _trial_settings(run: Settings, config: TrainConfig, train: Subset) -> Settings:
    run_steps, batch_size = run.epochs * run.steps_per_epoch, min(run.batch_size, len(train.rows))
    steps = min(round(TRIAL_PART * run_steps), 2 * run.steps_per_epoch)
    # A quick rise of the rate, or of the energies' weight, would make every high rate look bad.
    return dataclasses.replace(
        run,
        lr=defaults.defaults_for(config).lr,
        batch_size=batch_size,
        epochs=1,
        chooses_length=False,
        steps_per_epoch=min(max(steps, TRIAL_STEPS[0]), TRIAL_STEPS[-1], run_steps),
        steady_steps=0,
        scheduler="linear",
        warm_up_part=0.5,
        energy_loss_growth=1.0,
        balance="edges",
    )


def _team_number(world: World, teams: int) -> int:
    """This rank's. There are so many teams or more, as far as there are ranks."""
    count = min(world.host.size, math.ceil(teams / world.host_count))
    own = world.host_of_rank[world.rank], world.host.rank * count // world.host.size
    return sorted(set(world.all_gather(own))).index(own)


def _table(search: RateSearch, walked: Outcomes, frames: int) -> str:
    title, unit = ("force MAE, meV/Å", 1e3) if search.metric == "mae_f" else ("loss", 1.0)
    rows = [["the start", f"{unit * search.start_error:.4g}", "-"]] + [
        [f"{search.rate_of(power):.2g}", f"{unit * error:.4g}", f"{1e3 * drift:.1f}"]
        for power, (error, drift) in sorted(walked.items())
    ]
    table = format_table(["lr", title, "drift, meV/Å"], rows)
    return f"The trials' errors, on {frames} of the frames:\n{table}"
