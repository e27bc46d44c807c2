"""SNES's generation in the place of a step. Ranks share out structures, not individuals."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mpi_train.console import logger
from mpi_train.data.batching import HostBatch
from mpi_train.data.dataset import Dataset, Subset
from mpi_train.data.shards import cost_of, shard_batch
from mpi_train.devices.device import Device
from mpi_train.inference.evaluator import Evaluator, batcher_for, on_host
from mpi_train.inference.micro_batches import Shard
from mpi_train.loss import SUMS_SHAPE, WEIGHTED_HUBER, label_counts
from mpi_train.optim.snes import Snes, places_in
from mpi_train.parallel.replicas import Replicas
from mpi_train.parallel.world import World
from mpi_train.records import Floats, Integers
from mpi_train.step.state import TrainingState
from mpi_train.step.synchronous import ByRank, Requests, divergence, share_status
from mpi_train.step.timer import StepTimer
from mpi_train.tensors import Batch, Prediction

MOST_FEATURE_BYTES = 2 << 30  # a rank


class Features(NamedTuple):
    """A structure's predictions for each output weight, the bias and the shift on their own."""

    elements: Integers
    values: NDArray[Any]  # [1 + 3 atoms + 9, elements, units + 2]: energy, forces and stress


class Objective:
    """Many individuals' errors on a rank's structures, if possible without a pass for each."""

    def __init__(
        self,
        state: TrainingState,
        evaluator: Evaluator,
        own: Subset,
        between_micro_batches: Callable[[], None],
    ) -> None:
        """A generation can take minutes. `between_micro_batches` may raise to end it."""
        self._between_micro_batches = between_micro_batches
        self.state, self.evaluator, self.dataset = state, evaluator, own.dataset
        self._layer, self._scales, self._shifts = (part.numpy() for part in places_in(state.flat))
        self._features: dict[int, Features] = {}
        self.kept_rows = self._worth_keeping(own.rows)

    def _worth_keeping(self, rows: Integers) -> Integers:
        settings, width = self.state.settings, len(self._layer) + 1
        micro_batches = width * np.array([len(_elements(self.dataset, row)) for row in rows], int)
        pays = micro_batches < settings.epochs * settings.population
        values = pays * micro_batches * (3 * self.dataset.atom_count[rows] + 10)
        return rows[
            pays & (values.cumsum() * self.state.flat.weights.itemsize <= MOST_FEATURE_BYTES)
        ]

    def sums(self, individuals: Floats, rows: Integers) -> Floats:
        """[individuals, SUM_KINDS, LABELS], for `individuals` [individuals, weights]."""
        sums, is_kept = np.zeros((len(individuals), *SUMS_SHAPE)), np.isin(rows, self.kept_rows)
        if is_kept.any():
            self._compute_features([row for row in rows[is_kept] if row not in self._features])
            sums += self._from_features(individuals, rows[is_kept])
        loss = self.state.loss
        micro_batches = self._passes(individuals, rows[~is_kept], lambda p, b: loss(p, b.targets))
        for _, (_, found) in micro_batches:
            sums += found
        return sums

    def _from_features(self, individuals: Floats, rows: Integers) -> Floats:
        layer, scales = individuals[:, None, self._layer], individuals[:, self._scales]
        shifts, by_elements, parts = individuals[:, self._shifts], {}, []
        for row in rows:
            elements, values = self._features[row]
            if (key := elements.tobytes()) not in by_elements:
                factors = np.dstack([scales[:, elements, None] * layer, shifts[:, elements]])
                by_elements[key] = factors.reshape(len(individuals), -1).astype(values.dtype)
            parts.append(by_elements[key] @ values.reshape(len(values), -1).T)
        columns = [
            torch.from_numpy(np.hstack([part[:, span] for part in parts]))
            for span in (slice(1), slice(1, -9), slice(-9, None))
        ]
        cpu, loss = Device(), self.state.loss
        targets = batcher_for(self.state.model, self.dataset, cpu)(rows).to(cpu).targets
        sums = [loss(Prediction(*own), targets)[1] for own in zip(*columns, strict=True)]
        return on_host(torch.stack(sums))

    def _compute_features(self, rows: list[int]) -> None:
        """By the model's own passes, with one of the linear parameters at 1 and the others at 0."""
        data, new, width = self.dataset, {}, len(self._layer) + 1
        dtype = f"f{self.state.flat.weights.itemsize}"
        for row in rows:
            elements = _elements(data, row)
            shape = (3 * data.atom_count[row] + 10, len(elements), width)
            new[row] = Features(elements, np.zeros(shape, dtype))
        for element in {element for features in new.values() for element in features.elements}:
            units = np.tile(on_host(self.state.flat.weights), (width, 1))
            units[:, self._scales] = units[:, self._shifts] = 0
            units[:, self._layer] = np.eye(width, width - 1)
            units[:, self._scales[element]] = units[-1, self._shifts[element]] = 1
            having = np.array([row for row in rows if element in new[row].elements])
            for part, (energy, forces, stress) in self._passes(units, having, lambda p, _: p):
                by_structure = np.split(forces, data.atom_count[part].cumsum(), axis=1)
                for index, row in enumerate(part):
                    own = (energy[:, index], by_structure[index], stress[:, index])
                    values = np.hstack([column.reshape(width, -1) for column in own])
                    new[row].values[:, np.searchsorted(new[row].elements, element)] = values.T
        self._features |= new

    def _passes(
        self,
        individuals: Floats,
        rows: Integers,
        result: Callable[[Prediction, Batch], Sequence[Tensor]],
    ) -> list[tuple[Integers, list[Floats]]]:
        """Each pass's structures, and each of its results [individuals, ...]."""
        evaluator, flat = self.evaluator, self.state.flat
        device = evaluator.micro_batches.device
        on_device = torch.from_numpy(individuals).to(flat.weights.dtype).to(device.torch_device)

        def work(batches: Iterator[HostBatch]) -> list[tuple[Integers, list[Floats]]]:
            found = []
            for host_batch in batches:
                batch, results = host_batch.to(device), []
                for weights in on_device:
                    self._between_micro_batches()
                    with flat.replaced_by(weights):
                        results.append(
                            result(evaluator.predictor(batch.graphs, train=False), batch)
                        )
                    device.mark_step()
                columns = [on_host(torch.stack(column)) for column in zip(*results, strict=True)]
                found.append((host_batch.structures, columns))
            return found

        batcher = batcher_for(self.state.model, self.dataset, device)
        return evaluator.micro_batches.run(Shard(batcher, rows), work)


def _elements(data: Dataset, row: int) -> Integers:
    return np.unique(data.numbers[data.atom_start[row] : data.atom_start[row + 1]])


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
        """Shares out the structures. Collective."""
        self.world, self.state, self.dataset, self.timer = world, state, train.dataset, timer
        self.rule = cast(Snes, state.optimizer.rule)
        self.speeds = np.ones(world.size)
        # A structure stays with one rank, which can then keep its features.
        self._own = train.rows[shard_batch(cost_of(*train), self.speeds) == world.rank]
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
