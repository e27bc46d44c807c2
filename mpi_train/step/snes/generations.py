"""A generation in the place of a training step. Ranks share out structures, not individuals."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from mpi_train.data.dataset import Subset
from mpi_train.data.shards import cost_of, shard_batch
from mpi_train.evaluation.evaluator import Evaluator, on_host
from mpi_train.loss import WEIGHTED_HUBER, label_counts
from mpi_train.parallel.replicas import Replicas
from mpi_train.parallel.world import World
from mpi_train.records import Floats, Integers
from mpi_train.step.snes.objective import Objective
from mpi_train.step.snes.state import SnesState
from mpi_train.step.speeds import Speeds
from mpi_train.step.synchronous import Requests, divergence
from mpi_train.step.timer import StepTimer
from mpi_train.stop_signals import StopRequest


class Generations:
    length = 1  # steps between the moments at which all ranks agree

    def __init__(
        self,
        world: World,
        state: SnesState,
        train: Subset,
        evaluator: Evaluator,
        timer: StepTimer,
        stop: StopRequest,
    ) -> None:
        """Collective."""
        self.world, self.state, self.dataset, self.timer = world, state, train.dataset, timer
        self.stepper, self.speeds = self, Speeds(world.size, is_measured=False)
        # A structure stays with one rank, which can then keep its features.
        self._own = train.rows[shard_batch(cost_of(*train), self.speeds.relative) == world.rank]
        own = Subset(train.dataset, self._own)
        self.objective = world.each(
            lambda: Objective(state, evaluator, own, stop.raise_if_signalled)
        )
        self._replicas = Replicas(world, state.flat.weights)

    def plans(self, batches: Sequence[Integers]) -> Iterator[Integers]:
        return iter(batches)

    def take(self, plans: Iterable[Integers], requests: Callable[[], Requests]) -> Requests:
        """Collective. The state changes only after the last exchange, so it can be repeated."""
        world, state, (batch,) = self.world, self.state, plans
        # The mean goes first. It is not ranked, but its errors are those of the log.
        individuals = np.vstack([on_host(state.flat.weights), state.rule.sample(state.steps_taken)])

        def compute() -> Floats:
            with self.timer("compute"):
                return self.objective.sums(individuals, batch[np.isin(batch, self._own)])

        own = world.each(compute)
        with self.timer("exchange"):
            flags = [*requests(), self._replicas.checksum()]
            rows = world.stack(np.concatenate([flags, own.ravel()]))
            stop, save, checksums = rows.T[: len(flags)]
            self._replicas.align(checksums)
        # Sums over the whole batch, so that the ranking does not depend on who computed what.
        sums = rows[:, len(flags) :].sum(axis=0).reshape(own.shape)
        if not np.isfinite(sums[0]).all():
            raise divergence(f"the loss of generation {state.steps_taken + 1} is not finite")
        with self.timer("optimizer"):
            counts = label_counts(self.dataset, batch)
            state.rule.rank(sums[1:, WEIGHTED_HUBER] @ state.loss.coefficient(counts))
            state.optimizer.update(state.schedule.rate(state.steps_taken))
        state.progress.add_errors(sums[0], counts)
        state.progress.step += 1
        return Requests(bool(stop.any()), bool(save.any()))
