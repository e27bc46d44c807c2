"""LAMMPS on every rank, with the model as a pair style through ML-IAP's Python interface."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mpi_train.console import logger
from mpi_train.data.domains import Domain
from mpi_train.errors import EXIT_FAILED, InputError, RunError
from mpi_train.evaluation.distributed import SharedPredictor
from mpi_train.evaluation.domain_results import DomainResult
from mpi_train.evaluation.pieces import DomainPredictor
from mpi_train.lammps.engine import Engine, LammpsError, require_finite
from mpi_train.lammps.installation import find_installation, flush_output, lammps_module
from mpi_train.liveness import excused_wait
from mpi_train.parallel.group import Group, as_run_error
from mpi_train.parallel.world import World
from mpi_train.records import Flags, Integers

# ML-IAP gets one element for all types. The atomic numbers come from the types themselves.
ELEMENT = "X"


class Coupling:
    """The object that ML-IAP calls. The names of its attributes are ML-IAP's."""

    ndescriptors = nparams = 1

    def __init__(self, engine: "PairEngine", cutoff: float) -> None:
        self.element_types = [ELEMENT]
        self.rcutfac = cutoff / 2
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

    def expand(self, text: str) -> str:
        return self.call("expand", text) or ""

    def masses(self) -> list[float]:
        pointer, types = self.call("extract_atom", "mass"), self.call("extract_setting", "ntypes")
        return pointer[1 : types + 1] if pointer else []

    def style(self, cutoff: float) -> list[str]:
        self._mliap.load_unified(Coupling(self, cutoff))
        return ["mliap", "unified", "EXISTS", "0"]

    def coefficients(self, types: int) -> list[str]:
        return [ELEMENT] * types

    def use(self, predictor: DomainPredictor | None, numbers: Integers) -> None:
        self._predict = None if predictor is None else SharedPredictor(self.group, predictor)
        self._numbers = numbers

    def compute_forces(self, data: Any) -> None:
        """Called by LAMMPS on all ranks."""
        assert self._predict is not None
        self._in_lammps.close()
        domain, is_present = self.group.each(lambda: self._domain_of(data))
        result = self._predict(domain)
        self.group.each(lambda: _hand_over(data, result, is_present))
        self._in_lammps.enter_context(excused_wait())

    def _note_failure(self, kind: type, error: BaseException, traceback: object) -> None:
        self._failure = error
        if not isinstance(error, RunError):  # which all ranks raise together
            self._end_the_others(error)

    def _domain_of(self, data: Any) -> tuple[Domain, Flags]:
        """Also whether each own atom exists. `fix gcmc` hides one by taking it out of `all`."""
        own, rows = data.nlistatoms, data.ntotal
        no_pairs = (np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros((0, 3)))
        if not own:
            return Domain(no_pairs[0], no_pairs[0], no_pairs[2], *no_pairs), np.zeros(0, bool)
        if own != self._lammps.extract_setting("nlocal") or (np.diff(data.iatoms[:own]) != 1).any():
            raise InputError("LAMMPS's neighbour list leaves out atoms, which the model must see.")
        extract = self._lammps.numpy.extract_atom
        ids, types, masks = (extract(name, nelem=rows).ravel() for name in ("id", "type", "mask"))
        if not ids[:own].all():
            raise InputError("pair_style mpi_train needs atom IDs. Remove `atom_modify id no`.")
        centre, neighbour, vector = no_pairs
        if data.npairs:
            # An atom and its periodic images share the first of their rows.
            _, first, same = np.unique(ids, return_index=True, return_inverse=True)
            centre, neighbour, vector = data.pair_i, first[same].take(data.pair_j), data.rij
        positions = extract("x", nelem=own, dim=3)
        domain = Domain(
            ids.astype(np.int64), self._numbers[types], positions, centre, neighbour, vector
        )
        return domain.without_unused_ghosts(), masks[:own] & 1 == 1

    def _end_the_others(self, error: BaseException) -> None:
        if self.world.size > 1:
            flush_output()
            reason = as_run_error(error) if isinstance(error, Exception) else "Interrupted."
            logger.error(f"On {self.world.name_of(self.world.rank)}: {reason}")
            self.world.abort(EXIT_FAILED)


def _hand_over(data: Any, result: DomainResult, is_present: Flags) -> None:
    require_finite(result.energies, result.gradient)
    energies = result.energies * is_present
    data.energy = energies.sum()
    if len(energies):
        data.eatoms = energies
    if len(result.gradient):
        data.update_pair_forces(result.gradient)


@contextlib.contextmanager
def _exception_hook(hook: Callable[..., None]) -> Iterator[None]:
    usual, sys.excepthook = sys.excepthook, hook
    try:
        yield
    finally:
        sys.excepthook = usual
