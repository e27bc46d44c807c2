"""Zero weights that fill a model up to the sizes of some kernels, and change no result."""

from torch import Tensor
from torch.nn import functional

# A parameter's last axes, by the end of its name: u is units, n is max_n, c is channels.
AXES = {
    "embedding": "u",
    "edge_encoder": "un",
    "radial_weight": "un",
    "channel_gate_weight": "cu",
    "channel_gate_bias": "c",
    "three_body_weight": "uc",
    "centre_weight": "uu",
    "centre_bias": "u",
    "neighbour_weight": "uu",
    "first_weight": "uu",
    "first_bias": "u",
    "second_weight": "uu",
    "second_bias": "u",
    "last_weight": "u",
    "last_bias": "",
    "scale": "",
}


def padded_parameters(
    parameters: dict[str, Tensor], units: int, radial: int, channels: int
) -> dict[str, Tensor]:
    sizes = {"u": units, "n": radial, "c": channels}
    return {
        name: padded(values, [sizes[axis] for axis in AXES[name.rpartition(".")[2]]])
        for name, values in parameters.items()
    }


def padded(values: Tensor, last_sizes: list[int]) -> Tensor:
    pairs = zip(reversed(last_sizes), reversed(values.shape), strict=False)
    margins = [margin for wanted, size in pairs for margin in (0, wanted - size)]
    return functional.pad(values, margins) if any(margins) else values
