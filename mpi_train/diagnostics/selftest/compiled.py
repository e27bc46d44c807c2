"""The plain model under torch.compile, as a yardstick."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from mpi_train.devices.capture import Work
from mpi_train.step.gradient import LocalGradient
from mpi_train.tensors import Batch, Graphs, Targets


class CompiledGradient(LocalGradient):
    """torch.compile refuses a second derivative, so the whole pass is traced first.

    Each shape is compiled for itself, which is the compiler's best case.
    """

    @cached_property
    def _compiled(self) -> dict[Hashable, Callable[..., Sequence[Tensor]]]:
        return {}

    def one_pass(self, on_final_buckets: Callable[[int], None] | None) -> Work:
        return Work(None, self._add_gradient)

    def _add_gradient(self, batch: Batch) -> Sequence[Tensor]:
        model = self.predictor.model  # type: ignore[attr-defined]
        trained = [part for part in model.parameters() if part.requires_grad]
        fields = [*batch.graphs, *batch.targets]

        def gradient(parameters: list[Tensor], fields: list[Tensor]) -> Sequence[Tensor]:
            graphs, count = Graphs(*fields[: len(batch.graphs)]), len(batch.graphs)
            loss, sums = self.loss(self.predictor(graphs, train=True), Targets(*fields[count:]))
            parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
            return sums, torch.cat([part.flatten() for part in parts])

        if (shapes := tuple(field.shape for field in fields)) not in self._compiled:
            traced = make_fx(gradient)(trained, fields)
            self._compiled[shapes] = torch.compile(traced, dynamic=False)
        with torch.no_grad():
            sums, found = self._compiled[shapes](trained, fields)
        self.flat.gradient.add_(found)
        return [sums]
