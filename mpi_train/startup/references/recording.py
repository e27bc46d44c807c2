"""Adding a round of training to a model's record."""

import dataclasses
import zlib

import numpy as np

from mpi_train.data.dataset import Subset
from mpi_train.model.record import LastRound, TrainingRecord
from mpi_train.records import Floats
from mpi_train.startup.references.adaptation import UNMOVED
from mpi_train.startup.references.compositions import (
    Compositions,
    formula_of,
    fractions_of,
    representatives,
)
from mpi_train.startup.references.refit import with_energy

MOST_COMPOSITIONS = 256
MOST_ROUNDS = 32
SAMPLED_FRAMES = 64


def with_start(record: TrainingRecord, name: str, digest: str) -> TrainingRecord:
    """The first start is always kept, since it says where the model's knowledge comes from."""
    starts = (*record.started_from, (name, digest))
    return dataclasses.replace(record, started_from=starts[:1] + starts[1:][1 - MOST_ROUNDS :])


def with_round(
    record: TrainingRecord, train: Subset, change: Floats, has_energies: bool
) -> TrainingRecord:
    """`change` [max_z + 1] is that of the reference energies, in eV."""
    size, elements = len(change), train.elements().tolist()
    moves = fractions_of(record.fitted_compositions, size) @ change
    pairs = zip(record.fitted_compositions, moves, strict=True)
    fitted = [formula for formula, move in pairs if abs(move) <= UNMOVED]
    fitted += _formulas(with_energy(train), size) if has_energies else []
    trained = [*record.compositions, *_formulas(train, size)]
    known = record.known_elements
    return dataclasses.replace(
        record,
        known_elements=None if known is None else tuple(sorted({*known, *elements})),
        trained_elements=tuple(sorted({*record.trained_elements, *elements})),
        compositions=representatives(trained, MOST_COMPOSITIONS, size),
        fitted_compositions=representatives(fitted, MOST_COMPOSITIONS, size),
    )


def with_rate(record: TrainingRecord, train: Subset, optimizer: str, lr: float) -> TrainingRecord:
    sample = sorted(set(position_checksums(train)))[
        :SAMPLED_FRAMES
    ]  # the smallest are a random choice
    return dataclasses.replace(record, last_round=LastRound(optimizer, lr, tuple(sample)))


def inherited_rate(record: TrainingRecord, train: Subset, optimizer: str) -> float:
    """The last round's learning rate, times the part of its frames that is trained on again."""
    last = record.last_round
    if last is None or last.optimizer != optimizer:
        return 0.0
    return (
        last.lr * len(set(position_checksums(train)) & set(last.frames)) / max(len(last.frames), 1)
    )


def position_checksums(frames: Subset) -> list[int]:
    """Of positions to 0.01 Å, so that a frame is known again in another file or format."""
    start = frames.dataset.atom_start
    positions = (frames.dataset.positions[start[row] : start[row + 1]] for row in frames.rows)
    return [zlib.crc32(np.rint(100 * own).astype("<i8").tobytes()) for own in positions]


def _formulas(subset: Subset, size: int) -> list[str]:
    """The most frequent first."""
    counts, of_frame = Compositions.of(subset, size)
    return [formula_of(counts[row]) for row in np.argsort(-np.bincount(of_frame), kind="stable")]
