"""The ASE calculator. Nothing that it imports needs MPI."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator as ase_calculator
from ase.data import chemical_symbols
from ase.outputs import Properties
from ase.stress import full_3x3_to_voigt_6_stress

from mpi_train.config.accept import Doubts, checked_names
from mpi_train.config.hardware import HardwareOptions
from mpi_train.config.values import check_values
from mpi_train.data.batching import Batcher
from mpi_train.data.dataset import Dataset, columns_from
from mpi_train.data.moving_neighbours import MovingNeighbours
from mpi_train.devices.device import Device
from mpi_train.devices.failures import using
from mpi_train.devices.select import open_device
from mpi_train.devices.torch_settings import standard_torch_settings
from mpi_train.errors import InputError, RunError
from mpi_train.evaluation.committee import (
    CALIBRATED,
    find_models,
    force_spreads,
    frame_spreads,
    spread_factor,
)
from mpi_train.model.backends.choice import make_predictor
from mpi_train.model.m3gnet import M3GNet
from mpi_train.model.record import require_seen_elements
from mpi_train.model.stock_files import read_model
from mpi_train.records import Floats, Frame, Origin
from mpi_train.tensors import Predictor

ModelPath = str | os.PathLike[str]
SKIN = 1.0  # Å
ONLY_STRUCTURE = np.zeros(1, np.int64)
SPREADS = ("energy_spread", "force_spread", "max_force_spread", "atom_force_spread")
# Messages are written for the command line, whose flags and ranks mean nothing here.
REWORDINGS = {
    r", or pass --.*": ".",
    r"--load_model_path: t": "T",
    r"--load_model_path | on rank 0's host": "",
    r"--device cpu": 'device="cpu"',
    r"--no-enable_op_fusion": "enable_op_fusion=False",
    r"--kernels (\w+)": r'kernels="\1"',
    r"--dtype float32": 'dtype="float32"',
    r"--accept has": "accept has",
    r"--accept (\w+)": r'accept="\1"',
}


class Calculator(ase_calculator.Calculator):
    """Energy, forces and stress from one model, or their mean and spread over several.

    A model is a checkpoint, a run folder, or the name of a MatterSim release. A committee's
    folder stands for its members. `device` may name a card, as in "npu:1". The other arguments
    mean what the flags of the same names do.
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(
        self,
        path_or_paths: ModelPath | Sequence[ModelPath],
        device: str = "auto",
        *,
        dtype: str = "float32",
        enable_op_fusion: bool | None = None,
        kernels: str = "auto",
        accept: str | Sequence[str] = (),
    ) -> None:
        super().__init__()
        kind, _, card = str(device).partition(":")
        if card and not card.isdecimal():
            raise InputError(f"device needs a name such as npu or npu:1, but got {device!r}.")
        self._options = HardwareOptions(
            device=kind, dtype=dtype, enable_op_fusion=enable_op_fusion, kernels=kernels
        )
        check_values(self._options)
        self._card = int(card) if card else None
        names = [path_or_paths] if isinstance(path_or_paths, str | os.PathLike) else path_or_paths
        with _without_flags(), standard_torch_settings():
            self._options.check_kernels()
            self._doubts = Doubts(checked_names(accept))
            paths = find_models(map(str, names))
            self._models, self._spread_factor = list(map(read_model, paths)), spread_factor(paths)
        if not self._models:
            raise InputError("Calculator needs at least one model.")
        if len(self._models) > 1:
            self.implemented_properties = [*self.implemented_properties, *SPREADS]
            self.implemented_properties += [CALIBRATED] if self._spread_factor else []
        cutoffs = {model.shape.cutoff for model in self._models}
        self._neighbours = {cutoff: MovingNeighbours(cutoff, SKIN) for cutoff in cutoffs}
        with _without_flags(), standard_torch_settings():
            _ = self._predictors  # a device that cannot be used is refused now

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(ase_calculator.all_changes),
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        self.results = {}  # or an error would leave the last structure's, to be taken for these
        with _without_flags(), standard_torch_settings():
            frame = self._frame_of(self.atoms)
            datasets = {cutoff: self._graph_of(frame, cutoff) for cutoff in self._neighbours}
            self._device.prepare_thread()  # another calculator may have chosen another card
            with using(self._device):
                by_model = [
                    self._predict(model, predictor, datasets[model.shape.cutoff])
                    for model, predictor in zip(self._models, self._predictors, strict=True)
                ]
        energies, forces, stresses = map(np.stack, zip(*by_model, strict=True))
        energy = float(energies.mean())
        self.results = {"energy": energy, "free_energy": energy, "forces": forces.mean(axis=0)}
        if np.linalg.matrix_rank(frame.cell) == 3:
            self.results["stress"] = full_3x3_to_voigt_6_stress(stresses.mean(axis=0))
        if len(by_model) > 1:
            self.results |= frame_spreads(energies, forces, self._spread_factor)
            self.results["atom_force_spread"] = force_spreads(forces)

    @property
    def kernels(self) -> str:
        """The name of those in use, or "plain"."""
        return self._predictors[0].backend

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
    def _predictors(self) -> list[Predictor]:
        options, device = self._options, self._device
        for model in self._models:
            model.to(getattr(torch, options.dtype)).to(device.torch_device)
        return [make_predictor(m, device, kernels=options.backend) for m in self._models]

    def _frame_of(self, atoms: Atoms | None) -> Frame:
        if not atoms:
            raise InputError("The structure has no atoms.")
        max_z = min(model.shape.max_z for model in self._models)
        unknown = atoms.numbers[(atoms.numbers < 1) | (atoms.numbers > max_z)]
        if len(unknown):
            raise InputError(
                f"The structure has {chemical_symbols[unknown[0]]}, but the model knows only the "
                f"elements from H to {chemical_symbols[max_z]}."
            )
        for model in self._models:
            require_seen_elements(model.record, atoms.numbers, "The structure", self._doubts)
        origin = Origin("The calculator's structure", 0)
        return Frame(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, origin)

    def _graph_of(self, frame: Frame, cutoff: float) -> Dataset:
        edges = self._neighbours[cutoff].edges(frame)
        return Dataset(**columns_from([frame], [edges], texts={}), texts=())

    def _predict(self, model: M3GNet, predictor: Predictor, data: Dataset) -> list[Floats]:
        """Energy [], forces [atoms, 3] and stress [3, 3]."""
        device, references = self._device, model.reference_energies
        batcher = Batcher(data, model.shape.threebody_cutoff, references, device, model.scale.dtype)
        found = predictor(batcher(ONLY_STRUCTURE).to(device).graphs, train=False)
        device.mark_step()
        # These are longer where the device pads its batches.
        energy, forces, stress = (part.cpu().numpy().astype(np.float64) for part in found)
        return [energy[0] + references[data.numbers].sum(), forces[: len(data.numbers)], stress[0]]


@contextlib.contextmanager
def _without_flags() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        message = str(error)
        for pattern, replacement in REWORDINGS.items():
            message = re.sub(pattern, replacement, message)
        raise type(error)(message) from None
