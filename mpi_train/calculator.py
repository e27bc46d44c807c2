"""The ASE calculator. Nothing that it imports needs MPI."""

import copy
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators import calculator as ase_calculator
from ase.outputs import Properties
from ase.stress import full_3x3_to_voigt_6_stress

from mpi_train.config.accept import Doubts, checked_names
from mpi_train.config.hardware import HardwareOptions
from mpi_train.config.option import check_values, options_as_keywords
from mpi_train.data.moving_neighbours import SKIN, MovingNeighbours
from mpi_train.devices.device import Device
from mpi_train.devices.select import open_device
from mpi_train.devices.torch_settings import standard_torch_settings
from mpi_train.errors import InputError
from mpi_train.inference.committee import (
    CALIBRATED,
    find_models,
    force_spreads,
    frame_spreads,
    spread_factor,
)
from mpi_train.inference.domain_results import AtomResults, per_volume
from mpi_train.inference.pieces import DomainPredictor, domain_predictor_on
from mpi_train.model.files import read_model
from mpi_train.model.potential import Potential, require_known_elements
from mpi_train.records import Frame, Origin

ModelPath = str | os.PathLike[str]
PER_ATOM = ("energies", "stresses")
SPREADS = ("energy_spread", "force_spread", "max_force_spread", "atom_force_spread")


class Calculator(ase_calculator.Calculator):
    """Energy, forces and stress from one model, or their mean and spread over several.

    A model is a checkpoint, a run folder, or the name of a MatterSim release. A committee's
    folder stands for its members. `device` may name a card, as in "npu:1". The other arguments
    mean what the flags of the same names do.
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress", *PER_ATOM]  # noqa: RUF012

    def __init__(
        self,
        path_or_paths: ModelPath | Sequence[ModelPath],
        device: str = "auto",
        *,
        dtype: str = "float32",
        enable_op_fusion: bool | None = None,
        kernels: str = "auto",
        micro_batch_edges: int | None = None,
        graph_capture: bool = True,
        accept: str | Sequence[str] = (),
    ) -> None:
        kind, _, card = str(device).partition(":")
        if card and not card.isdecimal():
            raise InputError(f"device needs a name such as npu or npu:1, but got {device!r}.")
        options = HardwareOptions(
            device=kind,
            dtype=dtype,
            enable_op_fusion=enable_op_fusion,
            micro_batch_edges=micro_batch_edges,
            graph_capture=graph_capture,
            kernels=kernels,
        )
        check_values(options)
        self._card = int(card) if card else None
        names = [path_or_paths] if isinstance(path_or_paths, str | os.PathLike) else path_or_paths
        with options_as_keywords(), standard_torch_settings():
            options.check_kernels()
            doubts, paths = Doubts(checked_names(accept)), find_models(map(str, names))
            models = list(map(read_model, paths))
        if not models:
            raise InputError("Calculator needs at least one model.")
        self._set_up(models, options, doubts, spread_factor(paths))

    @classmethod
    def for_models(
        cls,
        models: Sequence[Potential],
        device: Device,
        options: HardwareOptions,
        accept: tuple[str, ...] = (),
    ) -> "Calculator":
        """For this package's commands, which have their models and their device already."""
        calculator = cls.__new__(cls)
        calculator._device = device
        calculator._set_up(copy.deepcopy(models), options, Doubts(accept), None)
        return calculator

    def _set_up(
        self,
        models: Sequence[Potential],
        options: HardwareOptions,
        doubts: Doubts,
        factor: float | None,
    ) -> None:
        super().__init__()
        self._models, self._spread_factor = models, factor
        self._options, self._doubts, self._is_per_atom = options, doubts, False
        if len(self._models) > 1:
            self.implemented_properties = [*self.implemented_properties, *SPREADS]
            self.implemented_properties += [CALIBRATED] if self._spread_factor else []
        cutoffs = {model.shape.cutoff for model in self._models}
        self._neighbours = {cutoff: MovingNeighbours(cutoff, SKIN) for cutoff in cutoffs}
        with options_as_keywords(), standard_torch_settings():
            _ = self._predictors  # a device that cannot be used is refused now

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(ase_calculator.all_changes),
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        self.results = {}  # or an error would leave the last structure's, to be taken for these
        # Once they were asked for, they come with every step, which spares a second calculation.
        self._is_per_atom |= not set(PER_ATOM).isdisjoint(properties)
        with options_as_keywords(), standard_torch_settings():
            frame = self._frame_of(self.atoms)
            by_model = self._predict(frame)
        energies = np.stack([found.energies for found in by_model])
        forces = np.stack([found.forces for found in by_model])
        energy = float(energies.sum(axis=1).mean())
        self.results = {"energy": energy, "free_energy": energy, "forces": forces.mean(axis=0)}
        if self._is_per_atom:
            self.results["energies"] = energies.mean(axis=0)
        if np.linalg.matrix_rank(frame.cell) == 3:
            virial = np.mean([found.virial for found in by_model], axis=0)
            self.results["stress"] = full_3x3_to_voigt_6_stress(per_volume(virial, frame.cell))
            if self._is_per_atom:
                virials = np.array([found.atom_virials for found in by_model]).mean(axis=0)
                self.results["stresses"] = per_volume(virials, frame.cell)
        if len(by_model) > 1:
            self.results |= frame_spreads(energies.sum(axis=1), forces, self._spread_factor)
            self.results["atom_force_spread"] = force_spreads(forces)

    @property
    def kernels(self) -> str:
        """The name of those in use, or "plain"."""
        return self._predictors[0].predictor.backend

    def get_spin_polarized(self) -> bool:
        """Else ASE stores a bound method here, a cycle that delays freeing the card's memory."""
        return False

    def check_state(self, atoms: Atoms, tol: float | None = None) -> list[str]:
        """Exact by default. ASE's tolerance of 1e-15 costs a small model 4% of its time."""
        return super().check_state(atoms, tol)

    def export_properties(self) -> Properties:
        """For `Atoms.get_properties`, which refuses names that ASE does not know."""
        ours = (*SPREADS, CALIBRATED)
        return Properties({key: own for key, own in self.results.items() if key not in ours})

    def __getstate__(self) -> dict[str, Any]:
        """For copies and other processes, which load the device and the kernels again."""
        return {
            key: own for key, own in vars(self).items() if key not in ("_device", "_predictors")
        }

    def _get_name(self) -> str:
        return "mpi_train"

    @cached_property
    def _device(self) -> Device:
        return open_device(self._options.device, dtype=self._options.dtype, card=self._card)

    @cached_property
    def _predictors(self) -> list[DomainPredictor]:
        return [domain_predictor_on(self._device, model, self._options) for model in self._models]

    def _frame_of(self, atoms: Atoms | None) -> Frame:
        if not atoms:
            raise InputError("The structure has no atoms.")
        for model in self._models:
            require_known_elements(model, atoms.numbers, "The structure", self._doubts)
        origin = Origin("The calculator's structure", 0)
        return Frame(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, origin)

    def _predict(self, frame: Frame) -> list[AtomResults]:
        """By model."""
        domains = {cutoff: search.domain(frame) for cutoff, search in self._neighbours.items()}
        self._device.prepare_thread()  # another calculator may have chosen another card
        return [
            predictor(domains[predictor.cutoff]).by_atom(self._is_per_atom)
            for predictor in self._predictors
        ]
