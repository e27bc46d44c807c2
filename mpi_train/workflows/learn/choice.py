"""Which frames to label: doubtful ones that are unlike the labelled frames and each other."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mpi_train.config.predict import SelectOptions
from mpi_train.inference.committee import force_spreads
from mpi_train.inference.descriptors import SelectedSet, Signature, signature_of
from mpi_train.inference.prediction import Predictions

FAR = 1.0  # Å. Surroundings that differ by more are all equally new.
LARGEST_SPREAD = 10.0  # eV/Å. Beyond it, no member's dynamics meant anything.


class Assessment(NamedTuple):
    """Of one frame. The spreads are raw, in eV/Å, and None for a single model."""

    signature: Signature
    force_spread: float | None
    max_force_spread: float | None


def assess(predictions: Predictions) -> list[Assessment]:
    """Describes each frame by its least certain atom, or for one model by its largest force."""
    _, annotated, by_model, graphs, cutoff = predictions
    forces = np.stack([predicted.forces for predicted in by_model])
    by_atom = force_spreads(forces) if len(forces) > 1 else np.linalg.norm(forces[0], axis=1)
    by_frame = np.split(by_atom, graphs.atom_start[1:-1])
    return [
        Assessment(
            signature_of(graphs, row, cutoff, by_frame[row]),
            atoms.info.get("force_spread"),
            atoms.info.get("max_force_spread"),
        )
        for row, atoms in enumerate(annotated)
    ]


def doubtful(candidates: Sequence[Assessment], least_spread: float) -> list[int]:
    return [
        index
        for index, (_, _, spread) in enumerate(candidates)
        if spread is None or least_spread <= spread <= LARGEST_SPREAD
    ]


def choose(
    candidates: Sequence[Assessment], labelled: Iterable[Signature], count: int
) -> list[int]:
    """Again and again, the largest product of spread and distance to all that is known by then."""
    distances = np.full(len(candidates), FAR)
    spreads = np.array([own.max_force_spread or 1.0 for own in candidates])

    def add(signatures: Iterable[Signature]) -> None:
        known = SelectedSet()
        for signature in signatures:
            known.add(signature)
        gaps = [known.distance_to(own.signature) for own in candidates]
        np.minimum(distances, gaps, out=distances)

    add(labelled)
    chosen: list[int] = []
    while len(chosen) < count and (is_new := distances >= SelectOptions.select_distance).any():
        chosen.append(int(np.where(is_new, spreads * distances, -math.inf).argmax()))
        add([candidates[chosen[-1]].signature])
    return chosen
