"""One rank's part of a batch's gradient."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from mpi_train.data.batching import HostBatch
from mpi_train.evaluation.evaluator import on_host
from mpi_train.evaluation.micro_batches import MicroBatches, Shard
from mpi_train.loss import SUMS_SHAPE, Loss
from mpi_train.optim.flat import FlatParameters
from mpi_train.records import Floats
from mpi_train.tensors import Predictor


class LocalResult(NamedTuple):
    sums: Floats  # [SUM_KINDS, LABELS]
    norm: float  # of this rank's gradient

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.sums).all() and np.isfinite(self.norm))


NO_WORK = LocalResult(np.zeros(SUMS_SHAPE), 0.0)


class LocalGradient(NamedTuple):
    flat: FlatParameters
    predictor: Predictor
    loss: Loss
    passes: MicroBatches

    def compute(
        self,
        share: Shard,
        loss_scale: float = 1.0,
        prepared: list[HostBatch] | None = None,
        on_final_buckets: Callable[[int], None] | None = None,
    ) -> LocalResult:
        """Leaves the gradient, times `loss_scale`, in `flat.gradient`."""
        gradient = self.flat.gradient

        def work(batches: Iterator[HostBatch]) -> LocalResult:
            gradient.zero_()
            total, remaining = None, len(share.structures)
            for host_batch in batches:
                remaining -= len(host_batch.structures)
                batch = host_batch.to(self.passes.device)
                loss, sums = self.loss(self.predictor(batch.graphs, train=True), batch.targets)
                with self.flat.announcing_buckets(None if remaining else on_final_buckets):
                    (loss * loss_scale if loss_scale != 1 else loss).backward()
                total = sums if total is None else total + sums
            if total is None:
                return NO_WORK
            # The step's one wait for the device, which the exchange would need anyway.
            norm = torch.linalg.vector_norm(gradient, keepdim=True)
            values = on_host(torch.cat([total.flatten(), norm]))
            return LocalResult(values[:-1].reshape(SUMS_SHAPE), values[-1])

        return self.passes.run(share, work, prepared)

    def culprits(self, share: Shard) -> list[str]:
        """The frames that give a non-finite loss or gradient on their own."""
        return [
            str(share.batcher.dataset.origin(alone[0]))
            for alone in share.structures[:, None]
            if not self.compute(share._replace(structures=alone)).is_finite
        ]
