"""MatterSim's own training from new weights, at the best of its rates for acac.

python -m tools.accuracy.stock TRAIN VALID EPOCHS HISTORY
"""

import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Any

import ase.io
import torch
from mattersim.datasets.utils.build import build_dataloader
from mattersim.forcefield.m3gnet.m3gnet import M3Gnet
from mattersim.forcefield.m3gnet.scaling import AtomScaling
from mattersim.forcefield.potential import Potential

from mpi_train.devices.allocator import keeping_freed_memory
from mpi_train.model.m3gnet.shape import ModelShape


def labelled(path: str) -> tuple[list[Any], list[Any], list[Any]]:
    frames = ase.io.read(path, ":")
    energies = [atoms.get_potential_energy() for atoms in frames]
    return frames, energies, [atoms.get_forces() for atoms in frames]


@keeping_freed_memory()  # which doubles its speed
def main(train_path: str, valid_path: str, epochs: str, history: str) -> None:
    torch.manual_seed(42)
    frames, energies, forces = labelled(train_path)
    train = build_dataloader(frames, energies, forces, batch_size=16, shuffle=True)
    valid = build_dataloader(*labelled(valid_path), batch_size=16)
    network = M3Gnet(device="cpu", **dataclasses.asdict(ModelShape()))
    keys = {
        "scale_key": "per_species_forces_rms",
        "shift_key": "per_species_energy_mean_linear_reg",
    }
    network.set_normalizer(AtomScaling(frames, energies, forces, device="cpu", **keys))
    potential = Potential(network, device="cpu", lr=5e-3)
    loss = torch.nn.HuberLoss(delta=0.01)
    settings = {"include_energy": True, "include_forces": True, "include_stresses": False}
    settings |= {"loss_f": 1.0, "loss_s": 0.1, "wandb": None, "log": False}
    rows = []
    for epoch in range(int(epochs)):
        start = time.perf_counter()
        potential.train_one_epoch(train, epoch, loss, **settings)
        seconds = time.perf_counter() - start
        with potential.ema.average_parameters():
            errors = potential.train_one_epoch(valid, epoch, loss, mode="val", **settings)
        potential.scheduler.step()
        row = {"train_seconds": seconds, "seconds": time.perf_counter() - start}
        rows.append(json.dumps(row | {"valid_mae_f": errors[2]}) + "\n")
    Path(history).write_text("".join(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
