"""Feeding a rank's structures to its device in passes that fit the memory."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from mpi_train.config.hardware import HardwareOptions
from mpi_train.console import logger
from mpi_train.data.batching import NO_LOSS, Batcher, HostBatch
from mpi_train.data.ladder import MOST_EDGES, Ladder
from mpi_train.data.shards import (
    CPU_MICRO_BATCH_EDGES,
    CPU_PASS_EDGES,
    cost_of,
    split_into_micro_batches,
)
from mpi_train.devices.capture import GraphCapture, Work
from mpi_train.devices.device import Device, is_out_of_memory
from mpi_train.devices.failures import using
from mpi_train.errors import TooLarge
from mpi_train.liveness import note_advance
from mpi_train.model.potential import Potential, dtype_of
from mpi_train.records import Floats, Integers

T = TypeVar("T")
USABLE_MEMORY = 0.8
CPU_BYTES = 10**9  # up to which a pass grows beyond the usual size, if its edges are cheap
CAPTURED_PART = 1 / 3  # of the largest pass: graphs keep their memory, beside that of eager passes
# The loss scale suits the real errors, so in fp16 those of a graph's trial may overflow.
TRIAL_LOSS_FACTORS = (1.0, 2.0**-4, 2.0**-8, 2.0**-12, 2.0**-16)


class Shard(NamedTuple):
    """One rank's part of a batch, or of a data set."""

    batcher: Batcher
    structures: Integers
    coefficient: Floats = NO_LOSS


def default_micro_batch_edges(device: Device, model: Potential) -> int:
    free, per_edge = device.free_memory(), model.values_in_training() * dtype_of(model).itemsize
    if free is None:  # threads do not share a pass's fixed cost, so they get longer passes
        longer = min(
            CPU_MICRO_BATCH_EDGES * model.cpu_pass_edges // CPU_PASS_EDGES, CPU_BYTES // per_edge
        )
        return max(longer, CPU_MICRO_BATCH_EDGES) * min(torch.get_num_threads(), 2)
    padding = 2 if device.wants_fixed_shapes else 1
    return max(1, int(USABLE_MEMORY * free / (per_edge * padding)))


def ladder_for(device: Device, model: Potential, options: HardwareOptions) -> Ladder | None:
    """For passes that are to be captured, if the device can."""
    if not (device.can_capture and options.graph_capture):
        return None
    fitting = int(CAPTURED_PART * default_micro_batch_edges(device, model))
    return Ladder(model.shape.cutoff, model.shape.threebody_cutoff, min(fitting, MOST_EDGES))


class MicroBatches:
    """A second thread builds and pins the next pass while the device works on this one."""

    def __init__(self, device: Device, limit: int, ladder: Ladder | None = None) -> None:
        self.device, self._ladder = device, ladder
        self.capture = GraphCapture(device, is_wanted=ladder is not None)
        self.limit = limit  # edges and atoms a pass
        self._running: HostBatch | None = None

    @property
    def ladder(self) -> Ladder | None:
        """For a Batcher whose passes should be captured."""
        return self._ladder if self.capture.is_on else None

    def compute(self, work: Work, batch: HostBatch, *more: Tensor) -> Sequence[Tensor]:
        """`work.function` of a Batch and of `more`, on the device. Captured if it is padded."""
        if not batch.is_on_ladder:
            place = self.device.torch_device
            on_device = (part.to(place, non_blocking=True) for part in more)
            return work.run(batch.to(self.device), *on_device)

        def of_packed(indices: Tensor, reals: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            return work.function(batch.unpack(indices, reals), *rest)

        def trial_inputs() -> Iterator[Sequence[Tensor]]:
            for factor in TRIAL_LOSS_FACTORS:
                yield batch.indices, batch.with_far_labels(factor).reals, *more

        key = (work.key, *batch.index_shapes.values(), *batch.real_shapes.values())
        packed = work._replace(key=key, function=of_packed, trial_inputs=trial_inputs)
        return self.capture.run(packed, (batch.indices, batch.reals, *more))

    def prepare(self, shard: Shard, in_one_pass: bool = False) -> Future[list[HostBatch]]:
        parts = list(filter(len, [shard.structures])) if in_one_pass else self._split(shard)
        return self.device.worker("batches").submit(
            lambda: [shard.batcher(part, shard.coefficient) for part in parts]
        )

    def run(
        self,
        shard: Shard,
        work: Callable[[Iterator[HostBatch]], T],
        prepared: list[HostBatch] | None = None,
    ) -> T:
        """If the memory runs out, `work` is called again from the start, with smaller passes."""
        while True:
            self._running = None
            try:
                fits = prepared is not None and len(prepared) >= len(self._split(shard))
                batches = prepared if prepared and fits else self._one_ahead(shard)
                with using(self.device):
                    return work(self._tracked(batches))
            except Exception as error:
                if not is_out_of_memory(error) or self._running is None:
                    raise
            # Only here, outside the handler, has the traceback let go of the failed pass's tensors.
            if self._running.is_on_ladder or self.capture.holds_memory:
                self.capture.stop("the memory ran out")
                self.device.release_memory()
                shard = shard._replace(batcher=dataclasses.replace(shard.batcher, ladder=None))
            else:
                self._halve(shard, self._running)
            prepared = None

    def _split(self, shard: Shard) -> list[Integers]:
        costs = cost_of(shard.batcher.dataset, shard.structures)
        return split_into_micro_batches(shard.structures, costs, self.limit)

    def _one_ahead(self, shard: Shard) -> Iterator[HostBatch]:
        previous = None
        for part in self._split(shard):
            upcoming = self.device.worker("batches").submit(shard.batcher, part, shard.coefficient)
            if previous is not None:
                yield previous.result()
            previous = upcoming
        if previous is not None:
            yield previous.result()

    def _tracked(self, batches: Iterable[HostBatch]) -> Iterator[HostBatch]:
        for batch in batches:
            self._running = batch
            yield batch
            self.device.mark_step()
            note_advance()

    def _halve(self, shard: Shard, failed: HostBatch) -> None:
        self.device.release_memory()
        dataset = shard.batcher.dataset
        if len(failed.structures) == 1:
            row = int(failed.structures[0])
            raise TooLarge(
                f"{dataset.origin(row)}: with {dataset.atom_count[row]:,} atoms and "
                f"{dataset.edge_count[row]:,} edges, this structure alone does not fit the memory "
                f"of the {self.device.kind}. Remove it, or use a smaller model or a larger device."
            )
        self.limit = max(1, int(cost_of(dataset, failed.structures).sum()) // 2)
        logger.warning(f"Out of memory. Going on with --micro_batch_edges {self.limit}.")
