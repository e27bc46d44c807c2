"""One rank's part of a batch's gradient."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from mpi_train.data.batching import HostBatch
from mpi_train.devices.agreement import TOLERANCES
from mpi_train.devices.capture import Work
from mpi_train.devices.device import is_out_of_memory
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.inference.evaluator import on_host
from mpi_train.inference.micro_batches import MicroBatches, Shard
from mpi_train.liveness import note_advance
from mpi_train.loss import SUMS_SHAPE, Loss
from mpi_train.model.potential import PartialPredictor
from mpi_train.optim.flat import FlatParameters
from mpi_train.parallel.partners import PartnerLeft
from mpi_train.records import Floats
from mpi_train.step.splitting import SplitPass, SplitPredictor
from mpi_train.tensors import Batch, Predictor


class LocalResult(NamedTuple):
    sums: Floats  # [SUM_KINDS, LABELS]
    norm: float  # of this rank's gradient

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.sums).all() and np.isfinite(self.norm))


NO_WORK = LocalResult(np.zeros(SUMS_SHAPE), 0.0)
NO_RESULT = LocalResult(np.full(SUMS_SHAPE, np.nan), np.nan)


class LocalGradient(NamedTuple):
    flat: FlatParameters
    predictor: Predictor
    loss: Loss
    micro_batches: MicroBatches
    precision: Precision = FULL_PRECISION  # the predictor's

    def compute(
        self,
        shard: Shard,
        loss_scale: float = 1.0,
        prepared: list[HostBatch] | None = None,
        on_final_buckets: Callable[[int], None] | None = None,
    ) -> LocalResult:
        """Leaves the gradient, times `loss_scale`, in `flat.gradient`."""
        scales = self._as_inputs(loss_scale)

        def work(batches: Iterator[HostBatch]) -> LocalResult:
            self.flat.gradient.zero_()
            total, remaining = None, len(shard.structures)
            for host_batch in batches:
                remaining -= len(host_batch.structures)
                # A launch runs no Python, so it could not tell of final buckets.
                is_silent = remaining or host_batch.is_on_ladder
                one_pass = self.one_pass(None if is_silent else on_final_buckets)
                (sums,) = self.micro_batches.compute(one_pass, host_batch, *scales)
                total = sums if total is None else total + sums
            return NO_WORK if total is None else self._result(total)

        return self.micro_batches.run(shard, work, prepared)

    def compute_split(
        self,
        split: SplitPass,
        loss_scale: float,
        prepared: list[HostBatch],
        on_final_buckets: Callable[[int], None] | None,
    ) -> LocalResult:
        """Like `compute`, together with the partners. Alone, a rank cannot repeat its pass."""
        device, result = self.micro_batches.device, NO_WORK
        local = self._replace(
            predictor=SplitPredictor(cast(PartialPredictor, self.predictor), split)
        )
        self.flat.gradient.zero_()
        try:
            for host_batch in prepared:  # one at most
                batch, scales = split.narrowed(host_batch.to(device)), self._as_inputs(loss_scale)
                result = self._result(*local.one_pass(on_final_buckets).run(batch, *scales))
                device.mark_step()
                note_advance()
        except PartnerLeft:
            return NO_WORK
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return NO_RESULT
        return result

    def _as_inputs(self, loss_scale: float) -> list[Tensor]:
        """Of the pass, since a graph would freeze a number."""
        scale = np.full(1, loss_scale, np.float32)
        return [self.micro_batches.device.host_tensor(scale)] if loss_scale != 1 else []

    def _result(self, sums: Tensor) -> LocalResult:
        """The step's one wait for the device, which the exchange would need anyway."""
        norm = torch.linalg.vector_norm(self.flat.gradient, keepdim=True)
        values = on_host(torch.cat([sums.flatten(), norm]))
        return LocalResult(values[:-1].reshape(SUMS_SHAPE), values[-1])

    def one_pass(self, on_final_buckets: Callable[[int], None] | None) -> Work:
        flat, predictor, loss = self.flat, self.predictor, self.loss

        def add_gradient(batch: Batch, scale: Tensor | None = None) -> Sequence[Tensor]:
            prediction = predictor(batch.graphs, train=True)
            value, sums, details = loss.in_detail(prediction, batch.targets)
            with flat.announcing_buckets(on_final_buckets):
                (value if scale is None else value * scale.squeeze()).backward()
            return [sums, *details]

        def changes() -> Sequence[Tensor]:
            return list(flat.by_name(flat.gradient).values())

        key, tolerance = (flat, id(predictor), loss), TOLERANCES[self.precision.operand_dtype]
        return Work(key, add_gradient, changes, tolerance, used_outputs=1)

    def culprits(self, shard: Shard) -> list[str]:
        """The frames that give a non-finite loss or gradient on their own."""
        return [
            str(shard.batcher.dataset.origin(alone[0]))
            for alone in shard.structures[:, None]
            if not self.compute(shard._replace(structures=alone)).is_finite
        ]
