"""Where each learned tensor of a MatterSim state dict lives in our parameters."""

from collections.abc import Mapping

import torch
from torch import Tensor

BRANCHES = ("g", "sigma")
EDGE_MLPS = ("edge", "atom")


def stock_views(ours: Mapping[str, Tensor], num_blocks: int) -> dict[str, list[Tensor]]:
    """For each of MatterSim's names, the views of `ours` that stand side by side in its tensor."""
    views = {
        "atom_embedding.mlp.0.linear.weight": [ours["embedding"].T],
        "edge_encoder.mlp.0.linear.weight": [ours["edge_encoder"]],
        "normalizer.scale": [ours["scale"]],
    }
    for side, branch in enumerate(BRANCHES):
        for depth, layer in enumerate(("first", "second", "last")):
            for kind in ("weight", "bias"):
                name = f"final.{branch}.{depth}.linear.{kind}"
                views[name] = [ours[f"readout.{layer}_{kind}"][side]]
    for index in range(num_blocks):
        prefix = f"blocks.{index}."
        block = {name.removeprefix(prefix): ours[name] for name in ours if name.startswith(prefix)}
        views |= {f"graph_conv.{index}.{name}": part for name, part in _block_views(block).items()}
    return views


def to_stock(ours: Mapping[str, Tensor], num_blocks: int) -> dict[str, Tensor]:
    """Copies under MatterSim's names."""
    views = stock_views(ours, num_blocks)
    return {name: torch.cat(parts, dim=-1).contiguous() for name, parts in views.items()}


def _block_views(block: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    views = {
        "three_body.atom_mlp.linear.weight": [block["channel_gate_weight"]],
        "three_body.atom_mlp.linear.bias": [block["channel_gate_bias"]],
    }
    for side, branch in enumerate(BRANCHES):
        name = f"three_body.edge_gate_mlp.{branch}.0.linear.weight"
        views[name] = [block["three_body_weight"][side]]
    for slot, mlp in enumerate(EDGE_MLPS):
        views[f"edge_layer_{mlp}.linear.weight"] = [block[f"{mlp}_update.radial_weight"]]
        for side, branch in enumerate(BRANCHES):
            layers = f"gated_mlp_{mlp}.{branch}"
            views[f"{layers}.0.linear.weight"] = [
                block["centre_weight"][slot, side],
                block["neighbour_weight"][slot, side],
                block[f"{mlp}_update.first_weight"][side],
            ]
            views[f"{layers}.0.linear.bias"] = [block["centre_bias"][slot, side]]
            views[f"{layers}.1.linear.weight"] = [block[f"{mlp}_update.second_weight"][side]]
            views[f"{layers}.1.linear.bias"] = [block[f"{mlp}_update.second_bias"][side]]
    return views
