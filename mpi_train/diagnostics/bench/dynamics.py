"""Whole steps of ASE's dynamics, neighbour search included, with our calculator or MatterSim's."""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.md.verlet import VelocityVerlet

from mpi_train.calculator import Calculator
from mpi_train.devices.device import Device
from mpi_train.files import torch_bytes
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.records import Frame

KELVIN, TIME_STEP = 300, 0.5 * units.fs


def dynamics(
    frame: Frame, model: M3GNet, path: str, device: Device, kernels: str = "auto"
) -> Callable[[Sequence[int]], None]:
    """A function that takes a step for each number that it is given. All paths move alike."""
    atoms = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc)
    spread = np.sqrt(atoms.get_masses() * units.kB * KELVIN)[:, None]
    atoms.set_momenta(spread * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    with tempfile.TemporaryDirectory() as folder:
        file, place = Path(folder) / "model.pth", str(device.torch_device)
        file.write_bytes(torch_bytes(model.as_checkpoint()))
        if path == "stock":
            from mattersim.forcefield.potential import MatterSimCalculator

            atoms.calc = MatterSimCalculator.from_checkpoint(str(file), device=place)
        elif path == "fused":
            atoms.calc = Calculator(file, place, kernels=kernels)
        else:
            atoms.calc = Calculator(file, place, enable_op_fusion=False)
    integrator = VelocityVerlet(atoms, TIME_STEP)

    def run(numbers: Sequence[int]) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the box that MatterSim puts around a molecule
            integrator.run(len(numbers))

    return run
