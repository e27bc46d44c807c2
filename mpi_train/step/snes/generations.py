"""A generation in the place of a training step. Ranks share out structures, not individuals."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.data.shards import cost_of, shard_batch
from mpi_train.inference.evaluator import Evaluator, on_host
from mpi_train.loss import WEIGHTED_HUBER, label_counts
from mpi_train.optim.snes import Snes
from mpi_train.parallel.replicas import Replicas
from mpi_train.parallel.world import World
from mpi_train.records import Floats, Integers
from mpi_train.step.snes.objective import Objective
from mpi_train.step.speeds import Speeds
from mpi_train.step.state import TrainingState
from mpi_train.step.status import ByRank, Requests, share_status
from mpi_train.step.synchronous import divergence
from mpi_train.step.timer import StepTimer


class GenerationStatus(NamedTuple):
    requests: ByRank
    checksum: ByRank  # of the weights
    sums: ByRank  # [1 + individuals, SUM_KINDS, LABELS]


class Generations:
    def __init__(
        self,
        world: World,
        state: TrainingState,
        train: Subset,
        evaluator: Evaluator,
        timer: StepTimer,
        between_micro_batches: Callable[[], None],
    ) -> None:
        """Collective."""
        self.world, self.state, self.dataset, self.timer = world, state, train.dataset, timer
        self.rule = cast(Snes, state.optimizer.rule)
        self.speeds = Speeds(world.size, is_measured=False)
        # A structure stays with one rank, which can then keep its features.
        self._own = train.rows[shard_batch(cost_of(*train), self.speeds.relative) == world.rank]
        own = Subset(train.dataset, self._own)
        self.objective = world.each(lambda: Objective(state, evaluator, own, between_micro_batches))
        self._replicas = Replicas(world, state.flat.weights)
        kept = sum(world.all_gather(len(self.objective.kept_rows)))
        logger.info(
            f"SNES has {state.settings.population} individuals, and keeps the features of {kept:,} "
            f"of the {len(train.rows):,} frames"
        )

    def take(
        self, batches: Sequence[Integers], requests: Callable[[], Requests]
    ) -> Iterator[Requests]:
        return (self._generation(batch, requests) for batch in batches)

    def _generation(self, batch: Integers, requests: Callable[[], Requests]) -> Requests:
        """The state changes only after the last exchange, so it can be repeated."""
        world, state = self.world, self.state
        # The mean goes first. It is not ranked, but its errors are those of the log.
        individuals = np.vstack([on_host(state.flat.weights), self.rule.sample(state.steps_taken)])

        def compute() -> Floats:
            with self.timer("compute"):
                return self.objective.sums(individuals, batch[np.isin(batch, self._own)])

        own = world.each(compute)
        with self.timer("exchange"):
            status = share_status(
                world, GenerationStatus(requests(), self._replicas.checksum(), own)
            )
            self._replicas.align(status.checksum)
        # Sums over the whole batch, so that the ranking does not depend on who computed what.
        sums = status.sums.sum(axis=0)
        if not np.isfinite(sums[0]).all():
            raise divergence(f"the loss of generation {state.steps_taken + 1} is not finite")
        with self.timer("optimizer"):
            counts = label_counts(self.dataset, batch)
            self.rule.rank(sums[1:, WEIGHTED_HUBER] @ state.loss.coefficient(counts))
            state.optimizer.update(state.learning_rate(state.steps_taken))
        state.progress.add_errors(sums[0], counts)
        state.progress.step += 1
        return Requests.of_any(status.requests)
