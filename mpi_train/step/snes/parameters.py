"""The part of the model that evolves: all that its energy is linear in, element by element.

An atom's energy is `scale[Z] * (weight @ features + bias) * gate + shift[Z]`. The features and the
gate stay as they are.
"""

import torch
from torch import Tensor

from mpi_train.config.resolved import Settings
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.optim.flat import FlatParameters
from mpi_train.optim.optimizer import Optimizer
from mpi_train.optim.snes import Snes
from mpi_train.records import Integers

WEIGHT, BIAS, SCALE, SHIFT = "readout.last_weight", "readout.last_bias", "scale", "shift_correction"


def places_in(flat: FlatParameters) -> tuple[Tensor, Tensor, Tensor]:
    """Of the output layer [units + 1], and of the scales and shifts [max_z + 1]."""
    place = flat.by_name(torch.arange(len(flat.weights)))
    return torch.cat([place[WEIGHT][0, 0], place[BIAS][0]]), place[SCALE], place[SHIFT]


def snes_optimizer(model: M3GNet, settings: Settings, elements: Integers) -> Optimizer:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in (WEIGHT, BIAS, SCALE, SHIFT))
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
