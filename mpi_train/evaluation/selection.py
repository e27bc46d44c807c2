"""Choosing the structures that are most worth labelling."""

import pickle
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from ase import Atoms
from loguru import logger

from mpi_train.errors import InputError
from mpi_train.evaluation.likeness import Collection, Signature
from mpi_train.evaluation.prediction_file import as_extended_xyz, without_results
from mpi_train.records import Origin


class Candidate(NamedTuple):
    spread: float  # eV/Å
    signature: Signature
    text: bytes  # the frame, as it would be written


def candidate_from(annotated: Atoms, origin: Origin, signature: Signature) -> Candidate:
    atoms = without_results(annotated)
    atoms.info |= {"source_file": origin.path, "source_frame": origin.frame}
    # The least certain atom decides. An average would hide a new defect in a large cell.
    return Candidate(atoms.info["max_force_spread"], signature, as_extended_xyz([atoms]))


class Selection:
    """Candidates wait in `spool`, an empty file, so that any number of them fits the memory."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._offsets: list[int] = []
        self._spreads: list[float] = []

    def add(self, candidates: list[Candidate]) -> None:
        for candidate in candidates:
            self._offsets.append(self._spool.tell())
            self._spreads.append(candidate.spread)
            pickle.dump(candidate, self._spool)

    def choose(self, count: int, least_distance: float) -> list[Candidate]:
        """By falling spread, less any within `least_distance` (Å) of one that is already chosen."""
        if not any(self._spreads):
            raise InputError(
                "The models agree on every force, so --select has nothing to go by. Give "
                "--load_model_path models that differ, such as a committee's."
            )
        chosen, known, passed_over = list[Candidate](), Collection(), 0
        for candidate in self._by_falling_spread():
            if known.distance_to(candidate.signature) < least_distance:
                passed_over += 1
                continue
            known.add(candidate.signature)
            chosen.append(candidate)
            if len(chosen) == count:
                break
        logger.info(
            f"Selected {len(chosen):,} of {len(self._spreads):,} frames; max_force_spread is "
            f"{chosen[-1].spread:.3g} to {chosen[0].spread:.3g} eV/Å (the median of all is "
            f"{np.median(self._spreads):.3g}). Near-duplicates passed over: {passed_over:,}"
        )
        if len(chosen) < count:
            logger.warning(
                f"--select asks for {count:,}, but only {len(chosen):,} frames are distinct. "
                "Add structures, or lower --select_distance."
            )
        return chosen

    def _by_falling_spread(self) -> Iterator[Candidate]:
        for index in np.argsort(-np.array(self._spreads), kind="stable"):
            self._spool.seek(self._offsets[index])
            yield pickle.load(self._spool)
