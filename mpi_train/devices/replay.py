"""Replaying work as a captured graph, which costs the host one launch instead of hundreds.

Work runs eagerly the first time. The second time it is captured, and its replay is held against
the eager result. Only a graph that agrees is used. Nothing here involves another rank, and a
failure changes no result, so each rank decides for itself.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mpi_train.config.spelling import setting
from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.devices.failures import DeviceLost, using
from mpi_train.devices.graphs import GraphPool

MOST_GRAPHS = 64  # on Ascend each takes some of the card's streams
GRAPH_MEMORY = 0.5  # of what was free at the first capture
# Of the relative error. A card's atomic additions come in any order, so eager runs differ too.
TOLERANCE, MIXED_TOLERANCE = 1e-3, 0.05
SMALLEST_SCALE = 1e-2  # eV, eV/Å or eV/Å³; a perfect crystal's forces are only rounding
SMALLEST_CHANGE = 1e-4  # of a tensor; a finer difference is in its last bits


class Work(NamedTuple):
    """Under one `key`, `function` must launch the same kernels on the same memory."""

    key: Hashable
    function: Callable[..., Sequence[Tensor]]  # of the inputs, on the device; it must not wait
    changes: Callable[[], Sequence[Tensor]] = tuple  # the tensors that it changes in place
    tolerance: float = TOLERANCE


@dataclass
class Graph:
    work: Work  # keeps alive the tensors that the graph reads
    inputs: list[Tensor]
    outputs: Sequence[Tensor] = ()
    replay: Callable[[], None] | None = None
    has_passed: bool = False

    def load(self, inputs: Sequence[Tensor]) -> None:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given, non_blocking=True)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        assert self.replay is not None
        self.load(inputs)
        self.replay()
        return [output.clone() for output in self.outputs]


class Replayer:
    """Where the device cannot capture, it runs everything eagerly."""

    def __init__(self, device: Device, is_wanted: bool = True) -> None:
        self.device = device
        self.replays = 0  # of graphs that have passed
        self._is_wanted = is_wanted
        self._graphs: dict[Hashable, Graph] = {}
        self._pool: GraphPool | None = None
        self._least_free: float | None = None  # bytes
        self._is_full = False

    @property
    def is_on(self) -> bool:
        return self._is_wanted and self.device.can_capture

    @property
    def holds_memory(self) -> bool:
        return bool(self._graphs)

    def run(self, work: Work, inputs: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """`inputs` may be on the host. The results are the caller's to keep."""
        key = (work.key, *(tensor.shape for tensor in inputs))
        graph = self._graphs.get(key) if self.is_on else None
        if graph is not None and graph.has_passed:
            self.replays += 1
            return graph.run(inputs)
        place = self.device.torch_device
        inputs = [tensor.to(place, non_blocking=True) for tensor in inputs]
        if graph is not None and (graph.replay is not None or self._has_room()):
            return self._try(graph, work, inputs)
        if graph is not None or self._is_full or (pool := self._open_pool()) is None:
            return work.function(*inputs)
        with pool.on_own_stream():
            outputs = work.function(*inputs)
        if len(self._graphs) >= 2 * MOST_GRAPHS:  # forget the oldest that came only once
            del self._graphs[next(key for key, own in self._graphs.items() if own.replay is None)]
        self._graphs[key] = Graph(work, [tensor.clone() for tensor in inputs])
        return outputs

    def stop(self, reason: str) -> None:
        """For good, and for all work on this device."""
        if self.is_on:
            logger.warning(f"Graph capture is off: {reason}. Small steps will be slower.")
        self.device.can_capture = False
        self._graphs.clear()

    def _open_pool(self) -> GraphPool | None:
        if self.is_on and self._pool is None:
            try:
                with using(self.device):
                    self._pool = self.device.new_graph_pool()
            except DeviceLost:
                raise
            except Exception as error:  # such as a torch_npu without graphs
                self.stop(_first_line(error))
        return self._pool if self.is_on else None

    def _has_room(self) -> bool:
        if not self._is_full:
            self.device.release_memory()
            free = self.device.free_memory() or 0
            self._least_free = self._least_free or (1 - GRAPH_MEMORY) * free
            captured = sum(graph.replay is not None for graph in self._graphs.values())
            self._is_full = captured >= MOST_GRAPHS or free < self._least_free
        return not self._is_full

    def _try(self, graph: Graph, work: Work, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Whatever the graph does, the eager run's results are those that count."""
        changed = work.changes()
        before = [tensor.clone() for tensor in changed]
        found: list[Tensor] | None = None
        try:
            with using(self.device):
                if graph.replay is None and self._pool is not None:
                    # On the first run's inputs, so that a graph which keeps them is found out.
                    captured = self._pool.capture(lambda: graph.work.function(*graph.inputs))
                    graph.replay, graph.outputs = captured
                    _restore(changed, before)
                found = graph.run(inputs) + [tensor.clone() for tensor in changed]
                self.device.synchronize()
        except DeviceLost as error:
            way_out = setting("graph_capture", False)
            raise DeviceLost(f"A graph's trial failed. Pass {way_out}. {error}") from error
        except Exception as error:
            found = None
            self.stop(_first_line(error))
        _restore(changed, before)
        outputs = work.function(*inputs)
        if found is not None:
            scales = [
                _norm(part).clamp(min=SMALLEST_SCALE * part.numel() ** 0.5) for part in outputs
            ]
            for now, then in zip(changed, before, strict=True):
                scales.append(_norm(now - then) + SMALLEST_CHANGE * _norm(now))
            errors = [_norm(a - b) for a, b in zip(found, [*outputs, *changed], strict=True)]
            self._judge(graph, *torch.stack([torch.stack(errors), torch.stack(scales)]).cpu())
        return outputs

    def _judge(self, graph: Graph, errors: Tensor, scales: Tensor) -> None:
        if not scales.isfinite().all():  # an overflow says nothing, so the trial is repeated
            return
        graph.has_passed = bool((errors <= graph.work.tolerance * scales).all())
        if not graph.has_passed:
            worst = float((errors / scales.clamp(min=1e-30)).max())
            self.stop(f"a replay differs from the eager result by {worst:.0e}, relatively")


def addresses_of(model: nn.Module) -> Hashable:
    """For a key. A graph would go on reading parameters at the place that they have left."""
    return tuple(parameter.data_ptr() for parameter in model.parameters())


def _restore(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def _norm(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
