"""Choosing the structures that are most worth labelling: uncertain ones that are unlike each other.

Their least certain atoms are compared, whatever the orientation, the cell and the atoms' order. A
mean over a large cell would hide a defect.
"""

import contextlib
import math
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from numpy.typing import NDArray

from mpi_train.config.predict import PredictOptions, SelectOptions
from mpi_train.console import logger
from mpi_train.data.dataset import Dataset
from mpi_train.data.domains import Domain
from mpi_train.devices.device import Device
from mpi_train.errors import InputError
from mpi_train.files import explaining_write_errors
from mpi_train.inference.committee import force_spreads
from mpi_train.inference.prediction import NamedModel, Predictions, Totals, predict
from mpi_train.inference.prediction_file import without_results
from mpi_train.parallel.group import Group
from mpi_train.records import Floats, Frame

BLUR = 0.1  # Å, of each interatomic distance
# Pairs of elements have random codes, so that any number of elements fits one length.
CODE_LENGTH = 16
CODES = np.random.RandomState(0).choice((-1, 1), (len(chemical_symbols), CODE_LENGTH))
# With this unit, moving one distance by a little changes a density by as much.
SLOPE = math.sqrt(CODE_LENGTH * math.sqrt(math.pi) / 2) / BLUR
DESCRIBED_ATOMS = 4  # in a slightly different frame, another may be the least certain


class Signature(NamedTuple):
    """Of a structure's least certain atoms, the least certain first."""

    densities: NDArray[np.float32]  # [atoms, CODE_LENGTH * bins], of distances by pair of elements
    neighbours: float  # of the first, as far as they count
    composition: tuple[tuple[int, int], ...]  # atomic numbers and their reduced counts


def signature_of(data: Dataset, structure: int, cutoff: float, spreads: Floats) -> Signature:
    """`spreads` is [the structure's atoms]."""
    whole, densities, counts = Domain.whole(data, structure), [], []
    for centre in np.argsort(-spreads, kind="stable")[:DESCRIBED_ATOMS]:
        is_own = whole.centre == centre
        neighbours = whole.numbers[whole.neighbour[is_own]]
        length = np.linalg.norm(whole.vector[is_own], axis=1)
        # A neighbour fades out over the last Å, so that crossing the cutoff changes nothing.
        weight = np.clip(cutoff - length, 0, 1)
        bins = np.exp(-0.5 * ((length[:, None] - np.arange(0, cutoff, BLUR)) / BLUR) ** 2)
        codes = CODES[whole.numbers[centre]] * np.roll(CODES[neighbours], 1, axis=1)
        densities.append(((codes.T * weight) @ bins).ravel() / SLOPE)
        counts.append(np.square(weight).sum())
    elements, amounts = np.unique(whole.numbers, return_counts=True)
    reduced = zip(elements.tolist(), (amounts // np.gcd.reduce(amounts)).tolist(), strict=True)
    return Signature(np.array(densities, np.float32), counts[0], tuple(reduced))


class SelectedSet:
    """The atoms of the structures that a new one is compared with."""

    def __init__(self) -> None:
        self._densities: dict[object, list[NDArray[np.float32]]] = defaultdict(list)

    def add(self, signature: Signature) -> None:
        self._densities[signature.composition].append(signature.densities)

    def distance_to(self, new: Signature) -> float:
        """From its least certain atom to the most similar one, in Å.

        While small, it is about the RMS change of the distances to that atom's neighbours.
        """
        known = self._densities[new.composition]
        if not known:
            return math.inf
        gaps = np.linalg.norm(np.concatenate(known) - new.densities[0], axis=1)
        return float(gaps.min()) / math.sqrt(max(new.neighbours, 1))


class Candidate(NamedTuple):
    spread: float  # eV/Å
    signature: Signature
    atoms: Atoms  # ready for DFT


def select(
    group: Group,
    device: Device,
    models: Sequence[NamedModel],
    frames: Iterable[Frame],
    options: PredictOptions,
    count: int,
    least_distance: float = SelectOptions.select_distance,
    scratch_folder: Path | None = None,
    spread_factor: float | None = None,
) -> tuple[list[Atoms], Totals]:
    """At most `count` distinct structures, the least certain first, on every rank. Collective.

    Only the root reads `frames`. It keeps the candidates in a file in `scratch_folder`.
    """
    if len({name for name, _ in models}) < 2:
        raise InputError(
            "--select needs the spread of several models. Give --load_model_path two or more, or "
            "the folder of a run with --population_mode committee."
        )
    with contextlib.closing(Candidates(scratch_folder)) as candidates:
        group.on_root(candidates.open)
        totals = predict(
            group,
            device,
            models,
            frames,
            options,
            candidates.add,
            _as_candidates,
            False,
            spread_factor,
        )
        if not totals.frames:
            return [], totals
        return group.from_root(lambda: candidates.choose(count, least_distance)), totals


def signatures_of(predictions: Predictions) -> list[Signature]:
    """Describes each frame by its least certain atom, or for one model by its largest force."""
    _, _, by_model, graphs, cutoff = predictions
    forces = np.stack([predicted.forces for predicted in by_model])
    by_atom = force_spreads(forces) if len(forces) > 1 else np.linalg.norm(forces[0], axis=1)
    by_frame = np.split(by_atom, graphs.atom_start[1:-1])
    return [signature_of(graphs, row, cutoff, by_frame[row]) for row in range(len(graphs))]


def _as_candidates(predictions: Predictions) -> list[Candidate]:
    candidates = []
    for row, signature in enumerate(signatures_of(predictions)):
        atoms, origin = without_results(predictions.atoms[row]), predictions.frames[row].origin
        atoms.info |= {"source_file": origin.path, "source_frame": origin.frame}
        # The least certain atom decides. An average would hide a new defect in a large cell.
        candidates.append(Candidate(atoms.info["max_force_spread"], signature, atoms))
    return candidates


class Candidates:
    """They wait in a file without a name, so that any number of them fits the memory."""

    _spool: IO[bytes]

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._place = f"a temporary file in {folder or tempfile.gettempdir()}"
        self._open_files = contextlib.ExitStack()
        self._offsets: list[int] = []
        self._spreads: list[float] = []

    def open(self) -> None:
        with explaining_write_errors(self._place):
            spool = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._spool = self._open_files.enter_context(spool)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # of a full disk, which `add` has reported
            self._open_files.close()

    def add(self, candidates: list[Candidate]) -> None:
        with explaining_write_errors(self._place):
            for candidate in candidates:
                self._offsets.append(self._spool.tell())
                self._spreads.append(candidate.spread)
                pickle.dump(candidate, self._spool)
            self._spool.flush()

    def choose(self, count: int, least_distance: float) -> list[Atoms]:
        """By falling spread, less any within `least_distance` (Å) of one that is already chosen."""
        if not any(self._spreads):
            raise InputError(
                "The models agree on every force, so --select has nothing to go by. Give "
                "--load_model_path models that differ, such as a committee's."
            )
        chosen, known, passed_over = list[Candidate](), SelectedSet(), 0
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
        return [candidate.atoms for candidate in chosen]

    def _by_falling_spread(self) -> Iterator[Candidate]:
        for index in np.argsort(-np.array(self._spreads), kind="stable"):
            self._spool.seek(self._offsets[index])
            yield pickle.load(self._spool)
