"""Stock MatterSim's training, prediction and calculator, with every advantage it can be given."""

import importlib.metadata
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import Calculator

from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.diagnostics.scenarios import Scenario
from mpi_train.files import torch_bytes
from mpi_train.loss import Loss
from mpi_train.model.potential import Potential
from mpi_train.records import GPA_PER_EV_A3

LEARNING_RATE = 2e-4  # its fine-tuning's


def stock_version() -> str | None:
    """MatterSim's version, or None, after saying why, where it cannot be imported."""
    try:
        importlib.import_module("mattersim.forcefield.potential")
        return importlib.metadata.version("mattersim")
    except Exception as error:  # its many dependencies fail in many ways
        logger.info(
            f"Stock MatterSim is left out: {error}. Install the extra `mattersim`, and then run "
            "`pip install --no-deps mattersim==1.2.3`."
        )
        return None


def stock_calculator(model: Potential, device: Device) -> Calculator:
    from mattersim.forcefield.potential import MatterSimCalculator

    with tempfile.TemporaryDirectory() as folder:  # it takes only a file
        (file := Path(folder) / "model.pth").write_bytes(torch_bytes(model.as_checkpoint()))
        return MatterSimCalculator.from_checkpoint(str(file), device=str(device.torch_device))


class StockRunner:
    """Steps and predictions. Its batches are built and on the device before anything is timed."""

    def __init__(self, scenario: Scenario, model: Potential, device: Device) -> None:
        from mattersim.datasets.utils.build import build_dataloader
        from mattersim.forcefield import potential
        from mattersim.forcefield.m3gnet.m3gnet import M3Gnet

        checkpoint, place = model.as_checkpoint(), str(device.torch_device)
        network = M3Gnet(device=place, **checkpoint["model_args"])
        network.load_state_dict(checkpoint["model"])
        self.potential = potential.Potential(network, device=place, lr=LEARNING_RATE)

        frames, data = scenario.frames, scenario.dataset
        self.has_stress = bool(data.has_label[:, 2].all())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the box that it puts around a molecule
            loader = build_dataloader(
                [Atoms(f.numbers, f.positions, cell=f.cell, pbc=f.pbc) for f in frames],
                data.energy.tolist(),
                np.split(data.forces, data.atom_start[1:-1]),
                list(data.stress * GPA_PER_EV_A3),
                cutoff=model.shape.cutoff,
                threebody_cutoff=model.shape.threebody_cutoff,
                batch_size=len(scenario.batches[0]),
            )
        self.batches = [batch.to(place) for batch in loader]

    def train(self, batch_numbers: Sequence[int]) -> None:
        loss = Loss()
        self.potential.train_one_epoch(
            [self.batches[number] for number in batch_numbers],
            epoch=0,
            loss=torch.nn.HuberLoss(delta=loss.huber_delta),
            include_energy=True,
            include_forces=True,
            include_stresses=self.has_stress,
            loss_f=loss.ratios[1],
            loss_s=loss.ratios[2],
            wandb=None,
            log=False,
        )

    def predict(self, batch_numbers: Sequence[int]) -> None:
        batches = [self.batches[number] for number in batch_numbers]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # from numpy, on its results
            self.potential.predict_properties(
                batches, include_forces=True, include_stresses=self.has_stress
            )
