"""LAMMPS on every rank, with the model as a pair style through ML-IAP's Python interface."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mpi_train.data.domains import Domain
from mpi_train.errors import InputError, RunError
from mpi_train.inference.distributed import SharedPredictor
from mpi_train.inference.domain_results import DomainResult
from mpi_train.inference.pieces import DomainPredictor
from mpi_train.liveness import excused_wait
from mpi_train.parallel.group import Group
from mpi_train.parallel.world import World
from mpi_train.records import Flags, Frame, Integers
from mpi_train.session import end_the_others
from mpi_train.workflows.lammps.engine import (
    ORIGIN,
    Engine,
    LammpsError,
    neighbours_for,
    require_finite,
)
from mpi_train.workflows.lammps.installation import find_installation, flush_output, lammps_module
from mpi_train.workflows.lammps.mliap_pairs import add_pair_forces
from mpi_train.workflows.lammps.pair_style import SubStyle

# ML-IAP gets one element for all types. The atomic numbers come from the types themselves.
ELEMENT = "X"
NO_REACH = 1e-6  # Å, ML-IAP's cutoff, so that it lists no pairs: see mliap_pairs.py


class Coupling:
    """The object that ML-IAP calls. The names of its attributes are ML-IAP's."""

    ndescriptors = nparams = 1
    rcutfac = NO_REACH / 2

    def __init__(self, engine: "PairEngine") -> None:
        self.element_types = [ELEMENT]
        self.compute_forces = engine.compute_forces

    def compute_descriptors(self, data: Any) -> None:
        """`compute_forces` does all the work."""

    compute_gradients = compute_descriptors


class PairEngine(Engine):
    is_pair_style = True

    def __init__(self, world: World, arguments: Sequence[str]) -> None:
        self.world = world
        with lammps_module(find_installation()) as module:
            self._mliap = importlib.import_module("lammps.mliap")
            self._one_rank_error = module.MPIAbortException
            try:
                self._lammps = module.lammps(cmdargs=list(arguments))
            except RuntimeError:
                flush_output()
                raise InputError("LAMMPS has not started. Its reason is above.") from None
        self._mliap.activate_mliappy(self._lammps)
        self._mliap.load_unified(Coupling(self))
        self.group = Group(self._lammps.get_mpi_comm().Dup())  # with -partition, a part of `world`
        self._predict: SharedPredictor | None = None
        self._numbers: Integers = np.zeros(0, np.int64)
        self._failure: BaseException | None = None
        self._in_lammps = contextlib.ExitStack()

    def close(self) -> None:
        self._lammps.close()
        self.group.comm.Free()
        flush_output()

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            # ML-IAP hands an exception of ours to this hook, and then ends the command.
            with self._in_lammps, _exception_hook(self._note_failure):
                self._in_lammps.enter_context(excused_wait())
                return getattr(self._lammps, method)(*arguments)
        except self._one_rank_error as error:
            failure = LammpsError(f"LAMMPS: {error.message}")
            self._end_the_others(failure)
            raise failure from None
        except Exception as error:
            raise self._failure or LammpsError(f"LAMMPS: {error}") from None
        finally:
            flush_output()

    def masses(self) -> list[float]:
        pointer, types = self.call("extract_atom", "mass"), self.call("extract_setting", "ntypes")
        return pointer[1 : types + 1] if pointer else []

    def styles(self, cutoff: float) -> list[SubStyle]:
        return [
            SubStyle("mliap", ["unified", "EXISTS", "0"], [ELEMENT]),
            # This brings the ghosts, and a neighbour list from which ML-IAP's is cut.
            SubStyle("zero", [repr(cutoff), "nocoeff", "full"], []),
            # LAMMPS gives the shortest sub-style the longest one's list. Beside D3, a full list
            # would overflow, so the shortest is one that takes a half list.
            SubStyle("zero", [repr(NO_REACH / 2), "nocoeff"], []),
        ]

    def use(self, predictor: DomainPredictor | None, numbers: Integers, factor: str = "1") -> None:
        """LAMMPS applies the factor itself."""
        self._predict, self._numbers = None, numbers
        if predictor is not None:
            self._predict = SharedPredictor(self.group, predictor)
            self._neighbours = neighbours_for(predictor)

    def compute_forces(self, data: Any) -> None:
        """Called by LAMMPS on all ranks."""
        assert self._predict is not None
        self._in_lammps.close()
        domain, images, is_present = self.group.each(lambda: self._domain_of(data))
        result = self._predict(domain)
        self.group.each(lambda: _hand_over(data, result, images, is_present))
        self._in_lammps.enter_context(excused_wait())

    def _note_failure(self, kind: type, error: BaseException, traceback: object) -> None:
        self._failure = error
        if not isinstance(error, RunError):  # which all ranks raise together
            self._end_the_others(error)

    def _domain_of(self, data: Any) -> tuple[Domain, Integers, Flags]:
        """Also LAMMPS's row for the neighbour of each edge, and whether each own atom exists.

        `fix gcmc` hides an atom by taking it out of the group `all`.
        """
        own, rows = self._lammps.extract_setting("nlocal"), data.ntotal
        if not own:
            none, no_vectors = np.zeros(0, np.int64), np.zeros((0, 3))
            return Domain(none, none, no_vectors, none, none, no_vectors), none, np.zeros(0, bool)
        if own != data.nlistatoms or (np.diff(data.iatoms[:own]) != 1).any():
            raise InputError("LAMMPS's neighbour list leaves out atoms, which the model must see.")
        extract = self._lammps.numpy.extract_atom
        ids, types, masks = (extract(name, nelem=rows).ravel() for name in ("id", "type", "mask"))
        if not ids[:own].all():
            raise InputError("pair_style mpi_train needs atom IDs. Remove `atom_modify id no`.")
        # The ghosts include the periodic images, so together with them the atoms are a cluster.
        positions, no_cell = extract("x", nelem=rows, dim=3), (np.zeros((3, 3)), np.zeros(3, bool))
        cluster = Frame(self._numbers[types], positions, *no_cell, ORIGIN)
        found = self._neighbours.domain(cluster, np.arange(own))
        centre, images, vector = found.centre, found.ids.take(found.neighbour), found.vector
        is_present = masks & 1 == 1
        if not is_present.all():
            is_kept = is_present[centre] & is_present[images]
            centre, images, vector = centre[is_kept], images[is_kept], vector[is_kept]
        # An atom and its periodic images share the first of their rows.
        _, first, same = np.unique(ids, return_index=True, return_inverse=True)
        edges = (centre, first[same].take(images), vector)
        domain = Domain(ids.astype(np.int64), cluster.numbers, found.positions, *edges)
        return domain.without_unused_ghosts(), images, is_present[:own]

    def _end_the_others(self, error: BaseException) -> None:
        if self.world.size > 1:
            flush_output()
            end_the_others(self.world, error)


def _hand_over(data: Any, result: DomainResult, images: Integers, is_present: Flags) -> None:
    require_finite(result.energies, result.gradient)
    energies = result.energies * is_present
    data.energy = energies.sum()
    if len(energies):
        data.eatoms = energies
    if len(result.gradient):
        add_pair_forces(data, result.domain.centre, images, result.domain.vector, result.gradient)


@contextlib.contextmanager
def _exception_hook(hook: Callable[..., None]) -> Iterator[None]:
    usual, sys.excepthook = sys.excepthook, hook
    try:
        yield
    finally:
        sys.excepthook = usual
