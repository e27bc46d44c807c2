"""Varied structures with the teacher's labels. A batch depends on its number and on no other."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from ase import Atoms, units
from ase.data import covalent_radii

from mpi_train.records import Floats, Integers
from mpi_train.report.holes import CLOSEST_START, LOWEST_SAFE_BARRIER
from mpi_train.simulation import guards
from mpi_train.simulation.structures import pair_vectors
from mpi_train.startup.labels.outliers import LARGE_FORCE
from mpi_train.workflows.distill.teacher import Label, ThermalMotion

# The config_types in a batch. Those of DEFORMED begin at a structure of the user's each.
DEFORMED = ("rattled", "strained") * 5 + ("compressed",) * 2
CLOSE_PAIRS, FROM_DYNAMICS = 4, 8
BATCH = len(DEFORMED) + CLOSE_PAIRS + FROM_DYNAMICS

LARGEST_RATTLE = 0.8  # of the thermal amplitude; unlike dynamics, it ignores the neighbours
LARGEST_STRAIN = 0.03  # the standard deviation of a component
COMPRESSIONS = (0.03, 0.12)  # of the lengths
ATOMS_PER_CLOSE_PAIR, PAIR_REACH = 48, 4.0  # Å
TIME_STEP, STEPS_PER_FRAME = 0.35, 5  # in radians of a typical vibration
KEPT_MOMENTUM = 0.9  # in a step, so that a cold start heats up within the first frames
COOLEST_PART = 0.15  # of the temperature
FRACTIONS = (1.0, 0.7, 0.4, 0.1)  # of a change, tried in turn until the teacher's labels are sound


class Variation:
    """One batch. `source` gives the user's structures, by any index from 0 on."""

    def __init__(
        self,
        source: Callable[[int], Atoms],
        label: Label,
        motion: ThermalMotion,
        seed: int,
        number: int,
    ) -> None:
        self._source, self._label, self._motion, self._number = source, label, motion, number
        # RandomState, unlike Generator, gives the same numbers in every version of NumPy.
        self._random = np.random.RandomState([seed, number])

    def __iter__(self) -> Iterator[Atoms]:
        """At most BATCH: what the teacher cannot label soundly is left out."""
        deformed = []
        kinds = self._random.permutation(DEFORMED).tolist()
        for index, kind in enumerate(kinds, self._number * len(DEFORMED)):
            if found := self._deformed(self._source(index), kind):
                deformed.append(found)
                yield _of_kind(found, kind)
        for start in deformed[:CLOSE_PAIRS]:
            if found := self._with_close_pairs(start):
                yield _of_kind(found, "close_pairs")
        steps = self._dynamics(self._source(self._number))
        last = STEPS_PER_FRAME * FROM_DYNAMICS
        for found in itertools.islice(steps, STEPS_PER_FRAME, last + 1, STEPS_PER_FRAME):
            yield _of_kind(found, "dynamics")

    def _sound(self, atoms: Atoms) -> Atoms | None:
        """Labelled, unless atoms have collapsed or the forces would drown all others."""
        try:
            with guards.guarding_the_geometry():
                guards.require_apart(atoms)
                labelled = self._label(atoms)
            guards.require_finite(labelled)
            guards.require_forces_below(labelled, LARGE_FORCE)
        except guards.SimulationFailed:
            return None
        return labelled

    def _deformed(self, start: Atoms, kind: str) -> Atoms | None:
        random, strain = self._random, np.zeros((3, 3))
        widths = random.uniform(0, LARGEST_RATTLE) * self._motion.amplitudes_of(start)
        rattle = widths * random.standard_normal((len(start), 3))
        if kind != "rattled":
            drawn = random.normal(0, random.uniform(0, LARGEST_STRAIN), (3, 3))
            strain = (drawn + drawn.T) / 2
        if kind == "compressed":
            strain -= random.uniform(*COMPRESSIONS) * np.eye(3)
        for fraction in FRACTIONS:
            atoms, deformation = start.copy(), np.eye(3) + fraction * strain
            atoms.cell = start.cell.array @ deformation
            atoms.positions = start.positions @ deformation + fraction * rattle
            if found := self._sound(atoms):
                return found
        return None

    def _with_close_pairs(self, start: Atoms) -> Atoms | None:
        """Only as close as the teacher still repels them, so that its holes are not passed on."""
        pairs, vectors = self._draw_pairs(start)
        if not len(pairs):
            return None
        distances = np.linalg.norm(vectors, axis=1)
        directions = vectors / distances[:, None]
        radii = covalent_radii[start.numbers[pairs]].sum(axis=1)
        closest = guards.COLLAPSED * radii
        pushes = self._random.uniform(0.1 * distances, distances - closest)  # [pairs], Å
        for fraction in FRACTIONS:
            atoms = start.copy()
            atoms.positions[pairs[:, 0]] += fraction * pushes[:, None] / 2 * directions
            atoms.positions[pairs[:, 1]] -= fraction * pushes[:, None] / 2 * directions
            if not (found := self._sound(atoms)):
                continue
            first, second = found.get_forces()[pairs.T]
            repels = ((second - first) * directions).sum(axis=1) > 0
            may_bond = distances - fraction * pushes > CLOSEST_START * radii
            fall = start.get_potential_energy() - found.get_potential_energy()
            if (repels | may_bond).all() and fall < LOWEST_SAFE_BARRIER:
                return found
        return None

    def _draw_pairs(self, atoms: Atoms) -> tuple[Integers, Floats]:
        """Atoms [pairs, 2], each once, and vectors [pairs, 3]. Rare elements come up as often."""
        pairs, vectors = pair_vectors(atoms, PAIR_REACH)
        first, second = pairs.T
        kinds = 1000 * atoms.numbers[first] + atoms.numbers[second]
        is_free, edges = first != second, list[int]()
        while is_free.any() and len(edges) <= len(atoms) // ATOMS_PER_CLOSE_PAIR:
            is_alike = is_free & (kinds == self._random.choice(np.unique(kinds[is_free])))
            own = np.flatnonzero(is_alike & (first == self._random.choice(first[is_alike])))
            edges.append(int(own[np.linalg.norm(vectors[own], axis=1).argmin()]))
            used = first[edges[-1]], second[edges[-1]]
            is_free &= ~np.isin(first, used) & ~np.isin(second, used)
        return pairs[edges], vectors[edges]

    def _dynamics(self, start: Atoms) -> Iterator[Atoms]:
        """Each step of Langevin dynamics, until one is not sound.

        Masses do not change which structures are visited. So each atom's mass is its stiffness:
        then all vibrate alike, and no light atom asks for short steps.
        """
        energy = units.kB * self._motion.temperature
        masses = energy / self._motion.amplitudes_of(start) ** 2  # [atoms, 1]
        widths = np.sqrt(masses * energy * self._random.uniform(COOLEST_PART, 1))
        atoms, momenta = start.copy(), widths * self._random.standard_normal((len(start), 3))
        while found := self._sound(atoms):
            yield found
            noise = widths * self._random.standard_normal(momenta.shape)
            kicked = momenta + TIME_STEP * found.get_forces()
            momenta = KEPT_MOMENTUM * kicked + np.sqrt(1 - KEPT_MOMENTUM**2) * noise
            atoms.positions = atoms.positions + TIME_STEP * (kicked + momenta) / (2 * masses)


def _of_kind(atoms: Atoms, kind: str) -> Atoms:
    atoms.info["config_type"] = kind
    return atoms
