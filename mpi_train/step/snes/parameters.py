"""The part of the model that evolves: all that its energy is linear in, element by element.

An atom's energy is `scale[Z] * (weight @ features + bias) * gate + shift[Z]`. The features and the
gate stay as they are.
"""

import torch
from torch import Tensor

from mpi_train.config.resolved import Settings
from mpi_train.errors import InputError
from mpi_train.model.potential import Potential
from mpi_train.optim.flat import FlatParameters
from mpi_train.optim.optimizer import Optimizer
from mpi_train.optim.snes import Snes
from mpi_train.records import Integers


def places_in(flat: FlatParameters) -> tuple[Tensor, Tensor, Tensor]:
    """Of the output layer [units + 1], and of the scales and shifts [max_z + 1]."""
    places = flat.by_name(torch.arange(len(flat.weights))).items()
    rows = ((own, flat.roles[name].linear_row) for name, own in places)
    layer = torch.cat([own[row].flatten() for own, row in rows if row is not None])
    by_part = {flat.roles[name].part: own for name, own in places}
    return layer, by_part["scale"], by_part["shift"]


def snes_optimizer(model: Potential, settings: Settings, elements: Integers) -> Optimizer:
    evolving = {
        name: role.part
        for name, role in model.roles().items()
        if role.part in ("scale", "shift") or role.linear_row is not None
    }
    if set(evolving.values()) != {"readout", "scale", "shift"}:
        raise InputError("SNES cannot train this kind of model. Choose another --optimizer.")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in evolving)
    flat = FlatParameters(model)
    weights, (layer, scales, shifts) = flat.weights.cpu(), places_in(flat)
    scales, shifts = scales[elements.tolist()], shifts[elements.tolist()]
    size = torch.zeros_like(weights)
    size[layer] = weights[layer].square().mean().sqrt()
    size[scales] = size[shifts] = weights[scales].abs()
    size[shifts] *= settings.loss_ratios[0] > 0  # unseen by the loss, they would drift
    sigma = (settings.snes_sigma * size).to(flat.weights.device)
    rule = Snes(flat, sigma, settings.population, settings.seed)
    return Optimizer(flat, max_gradient_norm=0, ema_decay=settings.ema_decay, rule=rule)
