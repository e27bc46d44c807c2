"""The part of the model that evolves: all that its energy is linear in, element by element.

An atom's energy is `scale[Z] * (weight @ features + bias) * gate + shift[Z]`. The features and the
gate stay as they are.
"""

import torch
from torch import Tensor

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.model.m3gnet import M3GNet
from mpi_train.optim.flat import StateTensors
from mpi_train.optim.optimizer import Optimizer
from mpi_train.optim.snes import Snes
from mpi_train.step.state import TrainingState

WEIGHT, BIAS, SCALE, SHIFT = "readout.last_weight", "readout.last_bias", "scale", "shift_correction"


class SnesState(TrainingState):
    def __init__(self, model: M3GNet, config: TrainConfig, train: Subset) -> None:
        self._elements = train.elements().tolist()
        super().__init__(model, config, len(train.rows), whitening={})

    def places(self) -> tuple[Tensor, Tensor, Tensor]:
        """In the flat weights: the output layer's [units + 1], scales and shifts [max_z + 1]."""
        place = self.flat.by_name(torch.arange(len(self.flat.weights)))
        return torch.cat([place[WEIGHT][0, 0], place[BIAS][0]]), place[SCALE], place[SHIFT]

    def _choose_trained(self) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name in (WEIGHT, BIAS, SCALE, SHIFT))

    def _new_optimizer(self, whitening: StateTensors) -> Optimizer:
        config, weights = self.config, self.flat.weights.cpu()
        assert config.population is not None
        layer, scales, shifts = self.places()
        scales, shifts = scales[self._elements], shifts[self._elements]
        size = torch.zeros_like(weights)
        size[layer] = weights[layer].square().mean().sqrt()
        size[scales] = size[shifts] = weights[scales].abs()
        size[shifts] *= config.include_energy  # unseen by the loss, they would drift
        sigma = (config.snes_sigma * size).to(self.flat.weights.device)
        optimizer = Optimizer(self.flat, max_gradient_norm=0, ema_decay=config.ema_decay)
        optimizer.rule = self.rule = Snes(self.flat, sigma, config.population, config.seed)
        return optimizer
