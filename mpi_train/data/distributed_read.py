"""Rank 0 reads frames a round at a time, and all ranks find their neighbours."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from ase.data import chemical_symbols

from mpi_train.data.dataset import Dataset, dataset_with_edges
from mpi_train.data.neighbours import OverlapError, find_edges
from mpi_train.data.shards import share_in_order
from mpi_train.errors import InputError
from mpi_train.parallel.group import Group
from mpi_train.progress_bar import ProgressBar
from mpi_train.records import Frame

T = TypeVar("T")
ATOMS_PER_RANK = 20_000  # of a round, which bounds the memory and the size of messages
MOST_ATOMS = 400_000


class Unlabelled(InputError):
    """A frame has no label, and the job needs some."""


def work_in_rounds(
    group: Group, frames: Iterable[Frame], work: Callable[[Sequence[Frame]], T], title: str
) -> Iterator[list[T]]:
    """Deals out the `frames` that the root reads, which gets the results in order. Collective."""
    rounds = _in_rounds(frames, group.size)
    with ProgressBar(title, "frames", is_shown=group.is_root) as progress:
        while True:
            taken = group.on_root(lambda: next(rounds, [])) or []
            if not group.broadcast(bool(taken)):
                return
            sizes = np.array([len(frame.numbers) for frame in taken], np.int64)
            shares = [taken[run] for run in share_in_order(sizes, np.ones(group.size))]
            own = group.scatter(shares if group.is_root else None)
            yield group.gather(group.each(partial(work, own)))
            progress.advance(len(taken))


def _in_rounds(frames: Iterable[Frame], ranks: int) -> Iterator[list[Frame]]:
    limit = min(ATOMS_PER_RANK * ranks, MOST_ATOMS)
    taken, atoms = [], 0
    for frame in frames:
        taken.append(frame)
        atoms += len(frame.numbers)
        if atoms >= limit:
            yield taken
            taken, atoms = [], 0
    if taken:
        yield taken


@dataclasses.dataclass(frozen=True)
class GraphBuilder:
    cutoff: float  # Å
    max_z: int
    needs_labels: bool
    skip_bad_frames: bool

    def __call__(self, frames: Sequence[Frame]) -> tuple[Dataset, list[str | None]]:
        """The usable frames, and for each of `frames` the reason why it was left out, if it was."""
        kept, edges, refusals = [], [], list[str | None]()
        for frame in frames:
            try:
                self._check(frame)
                edges.append(find_edges(frame, self.cutoff))
            except InputError as error:
                if not self.skip_bad_frames and isinstance(error, OverlapError):
                    advice = "To leave such frames out, pass --skip_bad_frames."
                    raise InputError(f"{error} {advice}") from None
                if not self.skip_bad_frames:
                    raise
                refusals.append(str(error))
            else:
                kept.append(frame)
                refusals.append(None)
        return dataset_with_edges(kept, edges), refusals

    def _check(self, frame: Frame) -> None:
        heaviest = int(frame.numbers.max())
        if heaviest > self.max_z:
            raise InputError(
                f"{frame.origin}: {chemical_symbols[heaviest]} (Z = {heaviest}) is beyond the "
                f"model's max_z of {self.max_z}. Remove such frames, or pass --skip_bad_frames."
            )
        if self.needs_labels and not (frame.has_labels or frame.is_left_out):
            raise Unlabelled(
                f"{frame.origin}: no labels: no energy, forces or stress were found. If they have "
                "other names, give them with --energy_key, --forces_key and --stress_key. "
                "To leave such frames out, pass --skip_bad_frames."
            )
