"""Graph capture without a card: operations are recorded, and later run again without their Python.

As in a real graph, Python numbers and the tensors' addresses are frozen, and nothing may wait.
"""

import contextlib
import functools
import itertools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mpi_train.devices.device import Device
from mpi_train.devices.failures import QUEUE_FAILURE
from mpi_train.devices.graphs import GraphPool
from mpi_train.diagnostics.bench.counting import OperationCounter
from mpi_train.optim import adam
from tests.devices.runtimes import install_npu
from tests.devices.stand_in import StandIn
from tests.devices.summing import ShuffledSums


class Stream:
    def wait_stream(self, stream):
        assert isinstance(stream, Stream)


class Runtime:
    """What capturing needs of `torch.npu` and `torch.cuda`, under their names."""

    def __init__(self):
        self.default = self.current = Stream()
        self.Stream = itertools.cycle([Stream() for _ in range(32)]).__next__
        self.graphs = []
        self.launches = 0
        self.is_launching = False
        self.fault = None  # one of those that RecordedGraph knows, or a function that alters calls
        self.sound_graphs = 0  # that are captured before it sets in

    def graph_pool_handle(self):
        return (0, 1)

    def current_device(self):
        return 0

    def memory_reserved(self):
        return 0

    def current_stream(self):
        return self.current

    def synchronize(self):
        pass

    @contextlib.contextmanager
    def stream(self, stream):
        with mock.patch.object(self, "current", stream):
            yield


class RecordedGraph(TorchDispatchMode):
    def __init__(self, runtime):
        super().__init__()
        self.runtime, self.calls, self.names = runtime, [], set()
        self.fault = runtime.fault if len(runtime.graphs) >= runtime.sound_graphs else None
        self.counter = OperationCounter()
        runtime.graphs.append(self)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if self.fault == "begin" or self.runtime.current is self.runtime.default:
            raise RuntimeError("graphs must be captured on a non-default stream")
        self.stream = self.runtime.current
        self.counter.__enter__()
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.counter.__exit__(None, None, None)
        if self.fault == "end" or self.counter.synchronisations:
            raise RuntimeError("operation failed due to a previous error during capture")
        if callable(self.fault):
            self.fault(self.calls)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.fault == "operator" and len(self.calls) == 25:
            raise RuntimeError("Cannot run aclop operators during NPU graph capture.")
        if self.fault == "queue in update" and func is torch.ops.aten.sqrt.out:
            raise RuntimeError(QUEUE_FAILURE)
        result = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.calls.append((func, *call))
            self.names.add(func.name().removeprefix("aten::"))
        return result

    @torch.no_grad()
    def replay(self):
        if self.fault == "launch":
            raise RuntimeError("AclmdlRIExecuteAsync failed, error code 207008")
        self.runtime.launches += 1
        calls = self.calls[: len(self.calls) // 2] if self.fault == "incomplete" else self.calls
        with mock.patch.object(self.runtime, "is_launching", True):
            for func, args, kwargs, kept in calls:
                result = func(*args, **kwargs)
                if not func._schema.is_mutable:
                    for own, new in zip(tree_leaves(kept), tree_leaves(result), strict=True):
                        own.copy_(new)


class Capturing:
    """For a subclass of Device."""

    can_capture = True

    @functools.cached_property
    def runtime(self):
        return Runtime()

    def new_graph_pool(self):
        return GraphPool(self.runtime, lambda: RecordedGraph(self.runtime))


class RecordingCard(Capturing, Device):
    """With its tensors on the CPU, which is much quicker than the stand-in."""

    kind = "recording card"

    def multiplies_natively(self, dtype):
        return False

    def free_memory(self):
        return 1 << 36


class CapturingStandIn(Capturing, StandIn):
    def free_memory(self):
        return 1 << 36


def install_capturing_npu(monkeypatch):
    npu, runtime = install_npu(monkeypatch), Runtime()
    names = "Stream stream current_stream current_device synchronize graph_pool_handle"
    for name in names.split():
        setattr(npu, name, getattr(runtime, name))
    npu.NPUGraph, npu.empty_cache = lambda: RecordedGraph(runtime), lambda: None
    return npu


class HostCounter(OperationCounter):
    """It leaves out what a launch runs on the device."""

    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.runtime.is_launching:
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)


@contextlib.contextmanager
def recording_card(fault=None, sound_graphs=0, shuffles=True):
    """Within it, every job gets a RecordingCard. Yields the runtime that they share."""
    runtime = Runtime()
    runtime.fault, runtime.sound_graphs = fault, sound_graphs
    with (
        mock.patch.object(RecordingCard, "runtime", runtime),
        mock.patch("mpi_train.devices.select._open", lambda *_: RecordingCard()),
        mock.patch("mpi_train.devices.graphs.unfinished_graphs", []),
        # A card's root. The CPU's is NumPy's, which no recording sees.
        mock.patch.object(adam, "_square_root", lambda values, out: torch.sqrt(values, out=out)),
        ShuffledSums() if shuffles else contextlib.nullcontext(),
    ):
        yield runtime
