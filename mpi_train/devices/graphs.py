"""Capturing a card's kernel launches as a graph. torch.npu has the same calls as torch.cuda."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

# A capture that could not be ended leaves the allocator with a pointer to its graph.
unfinished_graphs: list[Any] = []


class GraphPool:
    """Graphs that share their memory, so a replay may overwrite another graph's results."""

    def __init__(self, runtime: Any, new_graph: Callable[[], Any]) -> None:
        self._runtime, self._new_graph = runtime, new_graph
        self._handle, self._stream = runtime.graph_pool_handle(), runtime.Stream()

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
        """A function that replays `work`, and the tensors into which it writes the result."""
        graph = self._new_graph()
        self._runtime.synchronize()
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
        return graph.replay, result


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
