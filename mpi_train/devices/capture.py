"""Running work as a captured graph, which costs the host one launch instead of hundreds.

Work runs eagerly the first time. The second time it is captured, and its launch is held against
the eager result. Only a graph that agrees is used. Nothing here involves another rank, and a
failure changes no result, so each rank decides for itself.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mpi_train.config.option import setting
from mpi_train.console import logger
from mpi_train.devices.agreement import TOLERANCES, disagreement, scales_of
from mpi_train.devices.device import Device
from mpi_train.devices.failures import DeviceLost, TrialFailed, trying
from mpi_train.devices.graphs import GraphPool

MOST_GRAPHS = 64  # on Ascend each takes some of the card's streams
GRAPH_MEMORY = 0.5  # of what was free at the first capture


class Work(NamedTuple):
    """Under one `key`, `function` must launch the same kernels on the same memory.

    No field may refer to the GraphCapture. That cycle would keep its graphs and their memory alive.
    """

    key: Hashable
    function: Callable[..., Sequence[Tensor]]  # of the inputs, on the device; it must not wait
    changes: Callable[[], Sequence[Tensor]] = tuple  # the tensors that it changes in place
    tolerance: float = TOLERANCES[None]  # of the relative error
    used_outputs: int | None = None  # the first so many; the others are only for the trial
    # Inputs that suit a trial better than the real ones. The first without an overflow is taken.
    trial_inputs: Callable[[], Iterable[Sequence[Tensor]]] | None = None

    def run(self, *inputs: Any) -> Sequence[Tensor]:
        return self.function(*inputs)[: self.used_outputs]


@dataclass
class Graph:
    work: Work  # keeps alive the tensors that the graph reads
    inputs: list[Tensor]
    outputs: Sequence[Tensor] = ()
    launch: Callable[[], None] | None = None
    has_passed: bool = False

    def load(self, inputs: Sequence[Tensor]) -> None:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given, non_blocking=True)

    def run(self, inputs: Sequence[Tensor], count: int | None = None) -> list[Tensor]:
        """Returns the first `count` outputs."""
        assert self.launch is not None
        self.load(inputs)
        self.launch()
        return [output.clone() for output in self.outputs[:count]]


class GraphCapture:
    """Runs work as graphs, or eagerly where the device cannot capture."""

    def __init__(self, device: Device, is_wanted: bool = True) -> None:
        self.device = device
        self.launches = 0  # of graphs that have passed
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
            self.launches += 1
            return graph.run(inputs, work.used_outputs)
        inputs = self._on_device(inputs)
        if graph is not None and (graph.launch is not None or self._has_room()):
            self._try(graph, work, inputs)
        if graph is not None or self._is_full or (pool := self._open_pool()) is None:
            return work.run(*inputs)
        with pool.on_own_stream():
            outputs = work.run(*inputs)
        if len(self._graphs) >= 2 * MOST_GRAPHS:  # forget the oldest that came only once
            del self._graphs[next(key for key, own in self._graphs.items() if own.launch is None)]
        self._graphs[key] = Graph(work, [tensor.clone() for tensor in inputs])
        return outputs

    def stop(self, reason: str) -> None:
        """Turns capture off for good, and for all work on this device."""
        if self.is_on:
            logger.warning(f"Graph capture is off: {reason}. Small steps will be slower.")
        self.device.can_capture = False
        self._graphs.clear()
        self._pool = None

    def _on_device(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(self.device.torch_device, non_blocking=True) for tensor in inputs]

    def _open_pool(self) -> GraphPool | None:
        if self.is_on and self._pool is None:
            try:
                with trying(self.device):
                    self._pool = self.device.new_graph_pool()
            except TrialFailed as failure:  # such as a torch_npu without graphs
                self.stop(str(failure))
        return self._pool if self.is_on else None

    def _has_room(self) -> bool:
        if not self._is_full:
            self.device.release_memory()
            free = self.device.free_memory() or 0
            self._least_free = self._least_free or (1 - GRAPH_MEMORY) * free
            captured = sum(graph.launch is not None for graph in self._graphs.values())
            self._is_full = captured >= MOST_GRAPHS or free < self._least_free
        return not self._is_full

    def _try(self, graph: Graph, work: Work, inputs: Sequence[Tensor]) -> None:
        """Changes no tensor. An overflow says nothing, so it leaves the graph for a later trial."""
        changed = work.changes()
        before = [tensor.clone() for tensor in changed]

        def results_of(run: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
            results = [tensor.clone() for tensor in (*run(), *changed)]
            _restore(changed, before)
            return results

        def eagerly() -> list[Tensor]:
            return results_of(lambda: work.function(*inputs))

        for candidate in work.trial_inputs() if work.trial_inputs else [inputs]:
            inputs = self._on_device(candidate)
            scales = scales_of(expected := eagerly(), before)
            if np.isfinite(scales).all():
                break
        else:
            return
        try:
            with trying(self.device):
                if graph.launch is None and self._pool is not None:
                    # On the first run's inputs, so that a graph which keeps them is found out.
                    captured = self._pool.capture(lambda: graph.work.function(*graph.inputs))
                    graph.launch, graph.outputs = captured
                    _restore(changed, before)
                found = results_of(lambda: graph.run(inputs))
                self.device.synchronize()
        except DeviceLost as error:
            way_out = setting("graph_capture", False)
            raise DeviceLost(f"A graph's trial failed. Pass {way_out}. {error}") from error
        except TrialFailed as failure:
            _restore(changed, before)
            return self.stop(str(failure))
        worst = disagreement(found, expected, scales, work.tolerance, eagerly)
        graph.has_passed = worst is None
        if worst is not None:
            self.stop(f"a launch differs from the eager result by {worst:.0e}, relatively")


def addresses_of(parameters: Iterable[tuple[str, Tensor]]) -> Hashable:
    """For a key. A graph would go on reading parameters at the place that they have left."""
    return tuple(parameter.data_ptr() for _, parameter in parameters)


def _restore(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
