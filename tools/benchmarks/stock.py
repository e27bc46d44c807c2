"""MatterSim's own training, with the allocator settings that double its speed.

python -m tools.benchmarks.stock [the flags of its fine-tuning script]
"""

import dataclasses
import os
import runpy
import sys
import time
from typing import Any
from unittest.mock import Mock

import ase.io
import torch

from mpi_train.devices.environment import keeping_freed_memory
from mpi_train.model.m3gnet.shape import ModelShape


@keeping_freed_memory()
def from_scratch(train_path: str, valid_path: str, epochs: int) -> list[tuple[float, float]]:
    """Each epoch's seconds and validation force MAE, at the best of its learning rates for acac."""
    from mattersim.datasets.utils.build import build_dataloader
    from mattersim.forcefield.m3gnet.m3gnet import M3Gnet
    from mattersim.forcefield.m3gnet.scaling import AtomScaling
    from mattersim.forcefield.potential import Potential

    torch.manual_seed(42)
    train = build_dataloader(*(labels := _labelled(train_path)), batch_size=16, shuffle=True)
    valid = build_dataloader(*_labelled(valid_path), batch_size=16)
    network = M3Gnet(device="cpu", **dataclasses.asdict(ModelShape()))
    scale, shift = "per_species_forces_rms", "per_species_energy_mean_linear_reg"
    network.set_normalizer(AtomScaling(*labels, device="cpu", scale_key=scale, shift_key=shift))
    potential, loss = Potential(network, device="cpu", lr=5e-3), torch.nn.HuberLoss(delta=0.01)
    settings = {"include_energy": True, "include_forces": True, "include_stresses": False}
    settings |= {"loss_f": 1.0, "loss_s": 0.1, "wandb": None, "log": False}
    rows = []
    for epoch in range(epochs):
        start = time.perf_counter()
        potential.train_one_epoch(train, epoch, loss, **settings)
        with potential.ema.average_parameters():
            errors = potential.train_one_epoch(valid, epoch, loss, mode="val", **settings)
        potential.scheduler.step()
        rows.append((time.perf_counter() - start, errors[2]))
    return rows


def _labelled(path: str) -> tuple[list[Any], list[Any], list[Any]]:
    frames = ase.io.read(path, ":")
    energies = [atoms.get_potential_energy() for atoms in frames]
    return frames, energies, [atoms.get_forces() for atoms in frames]


if __name__ == "__main__":
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(alone, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    # The Materials Project's client, which the script imports and never uses.
    sys.modules.update(dict.fromkeys(("mp_api", "mp_api.client"), Mock()))
    with keeping_freed_memory():
        runpy.run_module("mattersim.training.finetune_mattersim", run_name="__main__")
