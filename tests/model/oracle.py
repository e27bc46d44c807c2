"""Thin handles on MatterSim itself."""

import importlib.metadata

import torch
from ase.units import GPa
from mattersim.datasets.utils.build import build_dataloader
from mattersim.forcefield.m3gnet.m3gnet import M3Gnet
from mattersim.forcefield.m3gnet.scaling import AtomScaling
from mattersim.forcefield.potential import MatterSimCalculator, Potential, batch_to_dict

__all__ = ["AtomScaling", "M3Gnet", "MatterSimCalculator", "Potential", "batch_to_dict"]

VERSION = importlib.metadata.version("mattersim")


def write_amplified_checkpoint(path, **model_args):
    """Written by MatterSim. Its untrained forces are near zero, so the weights are enlarged."""
    torch.manual_seed(0)
    model = M3Gnet(device="cpu", **model_args)
    for name, values in model.named_parameters():
        if "atom_embedding" in name:
            values.data.normal_()
        elif "edge_gate_mlp" in name or "edge_encoder" in name:
            values.data.mul_(20)
        elif "edge_layer" in name:
            values.data.mul_(10)
        else:
            values.data.mul_(1.3)
    model.normalizer.scale.uniform_(2, 4)
    model.normalizer.shift.uniform_(-1, 0)
    Potential(model, device="cpu").save(str(path))


def load(path, **settings):
    return Potential.from_checkpoint(str(path), device="cpu", load_training_state=False, **settings)


def loader(potential, structures, frames, batch_size):
    arguments = potential.model.model_args
    return build_dataloader(
        structures,
        [frame.energy for frame in frames],
        [frame.forces for frame in frames],
        [frame.stress / GPa for frame in frames],
        cutoff=arguments["cutoff"],
        threebody_cutoff=arguments["threebody_cutoff"],
        batch_size=batch_size,
    )


def calculate(path, atoms):
    atoms = atoms.copy()
    atoms.calc = MatterSimCalculator.from_checkpoint(str(path), device="cpu")
    return atoms
