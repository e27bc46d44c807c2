"""An update rule on the device, held against the same on the CPU in float64."""

import torch
from torch import Tensor, nn

from mpi_train.devices.agreement import against_cpu
from mpi_train.devices.device import Device
from mpi_train.errors import RunError
from mpi_train.model.potential import Role
from mpi_train.optim.flat import FlatParameters
from mpi_train.optim.optimizer import Optimizer

# Square, because the spare axes of an oblong matrix are arbitrary at first.
SHAPES = {"first_weight": (3, 8, 8), "bias": (8,), "second_weight": (4, 4)}
UPDATES = 7  # with and without a search for SOAP's axes
TOLERANCE = 0.05


class LooseParameters(nn.ParameterDict):
    """Something to optimize that is no model."""

    def roles(self) -> dict[str, Role]:
        return {name: Role(is_matrix=values.ndim > 1) for name, values in self.items()}


def require_working_rule(rule: str, device: Device) -> float:
    """Returns the relative error."""
    expected = [_change(rule, Device(), torch.float64)]
    verdict = against_cpu(
        device, lambda: [_change(rule, device, torch.float32)], expected, TOLERANCE
    )
    if not verdict.passed:
        raise RunError(
            f"Test updates with {rule} on the {device.kind} do not agree with the CPU's: "
            f"{verdict}. Pass --optimizer adamw, and please report this with the output of "
            "`python -m mpi_train check`."
        )
    return verdict.error


def _change(rule: str, device: Device, dtype: torch.dtype) -> Tensor:
    layers = LooseParameters({name: torch.zeros(shape) for name, shape in SHAPES.items()})
    flat = FlatParameters(layers.to(dtype).to(device.torch_device))
    optimizer = Optimizer(flat, max_gradient_norm=1.0, ema_decay=0.99, rule=rule)
    generator = torch.Generator().manual_seed(0)
    for _ in range(UPDATES):
        flat.gradient.copy_(torch.randn(len(flat.gradient), generator=generator))
        optimizer.update(lr=0.1)
        device.mark_step()
    return flat.weights
