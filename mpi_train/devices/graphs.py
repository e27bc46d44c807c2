"""Capturing a card's kernel launches as a graph. torch.npu has the same calls as torch.cuda."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

# A capture that could not be ended leaves the allocator with a pointer to its graph.
unfinished_graphs: list[Any] = []
_live_pools: "weakref.WeakSet[GraphPool]" = weakref.WeakSet()
STREAMS = 32  # of a card, which torch hands out in turn


class GraphPool:
    """Graphs that share their memory, so a launch may overwrite another graph's results.

    Destroying a CUDA graph frees the cuBLAS workspace of all that were captured on its stream. So
    a pool's graphs must be dropped together with it, and there no two pools may share a stream.
    """

    def __init__(
        self, runtime: Any, new_graph: Callable[[], Any], may_share_stream: bool = False
    ) -> None:
        self._runtime, self._new_graph = runtime, new_graph
        self._handle, self.card = runtime.graph_pool_handle(), runtime.current_device()
        self._stream: Any = runtime.Stream() if may_share_stream else self._unused_stream()
        self.memory = 0  # bytes that the allocator keeps for these graphs alone
        _live_pools.add(self)

    def _unused_stream(self) -> Any:
        for _ in range(2):
            for stream in (self._runtime.Stream() for _ in range(STREAMS)):
                if not any(stream == pool._stream for pool in _live_pools):
                    return stream
            gc.collect()  # a dropped calculator may be in a cycle of the caller's
        raise RuntimeError(f"all {STREAMS} streams of the card hold other models' graphs")

    @contextlib.contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """Libraries set up a stream at its first use, which must come before any capture."""
        usual = self._runtime.current_stream()
        self._stream.wait_stream(usual)
        try:
            with self._runtime.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A function that launches `work`, and the tensors into which it writes the result."""
        graph = self._new_graph()
        self._runtime.synchronize()
        reserved = self._runtime.memory_reserved()
        # Not the vendors' `graph` context: if ending fails, that leaves their stream current.
        with _without_garbage_collection(), self._runtime.stream(self._stream):
            unfinished_graphs.append(graph)
            # Other threads pin memory and wait for events meanwhile.
            graph.capture_begin(pool=self._handle, capture_error_mode="thread_local")
            try:
                result = work()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the first error tells more
                    _end(graph)
                raise
            _end(graph)
        self.memory += max(0, self._runtime.memory_reserved() - reserved)
        return graph.replay, result


def memory_of_graphs(card: int) -> int:
    """Bytes."""
    return sum(pool.memory for pool in _live_pools if pool.card == card)


def _end(graph: Any) -> None:
    graph.capture_end()
    unfinished_graphs.remove(graph)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Destroying an old graph would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
