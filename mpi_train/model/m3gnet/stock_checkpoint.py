"""Reading and writing MatterSim checkpoints."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from mpi_train import __version__
from mpi_train.config.train import LONGEST_CUTOFF
from mpi_train.console import logger
from mpi_train.errors import InputError
from mpi_train.model.m3gnet.basis import basis_constants
from mpi_train.model.m3gnet.network import Network
from mpi_train.model.m3gnet.shape import MAX_BASIS_SIZE, ModelShape
from mpi_train.model.record import TrainingRecord

Kind = TypeVar("Kind", bound=Network)
SHIFT = "normalizer.shift"
RECORD = "training_record"  # a key that MatterSim passes over
STOCK_DEFAULT_SHAPE = ModelShape(num_blocks=4)  # what MatterSim assumes for an absent argument
LEARNED_MODULES = ("atom_embedding.", "edge_encoder.", "graph_conv.", "final.")
LIMITS = dict.fromkeys(("max_n", "max_l"), MAX_BASIS_SIZE)
LIMITS |= dict.fromkeys(("cutoff", "threebody_cutoff"), LONGEST_CUTOFF)
ADVICE = "Give a .pth file that MatterSim or mpi_train wrote, or a nep.txt."
BRANCHES = ("g", "sigma")
EDGE_MLPS = ("edge", "atom")


def read(kind: type[Kind], checkpoint: Any, name: str) -> Kind:
    parts = ("model", "model_args")
    if not isinstance(checkpoint, dict) or not all(
        isinstance(checkpoint.get(part), dict) for part in parts
    ):
        raise InputError(f"{name} is no MatterSim model: it lacks {' or '.join(parts)}. {ADVICE}")
    if checkpoint.get("model_name", "m3gnet") != "m3gnet":
        raise InputError(f"{name} holds a {checkpoint['model_name']!r}, not an M3GNet. {ADVICE}")

    shape = _shape_from(checkpoint["model_args"], name)
    unread = dict(checkpoint["model"])
    # Before anything of the declared size is allocated.
    _take(unread.copy(), "atom_embedding.mlp.0.linear.weight", (shape.units, shape.max_z + 1), name)
    last_block = f"graph_conv.{shape.num_blocks - 1}.edge_layer_edge.linear.weight"
    _take(unread.copy(), last_block, (shape.units, shape.max_n), name)

    constants = {
        key: _take(unread, key, computed.shape, name) if key in unread else computed
        for key, computed in basis_constants(shape).items()
    }
    model = kind(shape, constants).double()
    for key, views in stock_views(model.state_dict(), shape.num_blocks).items():
        widths = [view.shape[-1] for view in views]
        stored = _take(unread, key, (*views[0].shape[:-1], sum(widths)), name)
        for view, part in zip(views, stored.split(widths, dim=-1), strict=True):
            view.copy_(part)
    references = _take(unread, SHIFT, model.scale.shape, name).double().numpy()
    model.reference_energies = references.copy()  # a committee writes its members' into it
    model.record = _record_from(checkpoint, name)
    if surplus := [key for key in unread if str(key).startswith(LEARNED_MODULES)]:
        raise InputError(
            f"{name} holds {surplus[0]}, for which an M3GNet with its model_args (num_blocks = "
            f"{shape.num_blocks}) has no place. Without it the predictions would be wrong. Correct "
            "model_args in the file."
        )
    if unread:
        logger.warning(
            f"{name} has tensors that M3GNet does not use: {', '.join(map(str, unread))}."
        )
    return model


def written(model: Network) -> dict[str, Any]:
    ours = {name: values.detach().cpu() for name, values in model.state_dict().items()}
    state = to_stock(ours, model.shape.num_blocks) | model.constants
    # Kept in float64 for our own use. MatterSim rounds it to float32 as it loads.
    state[SHIFT] = torch.from_numpy(model.reference_energies) + ours["shift_correction"].double()
    return {
        "model_name": "m3gnet",
        "model": state,
        "model_args": dataclasses.asdict(model.shape),
        "last_epoch": -1,
        "validation_metrics": {},
        "description": f"Trained with mpi_train {__version__}",
        RECORD: model.record.as_plain_values(),
    }


def _record_from(checkpoint: dict[str, Any], name: str) -> TrainingRecord:
    if RECORD not in checkpoint:
        return TrainingRecord()
    try:
        return TrainingRecord.from_plain_values(checkpoint[RECORD])
    except (KeyError, TypeError, ValueError):
        logger.warning(f"{name}: its {RECORD} cannot be read, so it counts as having none.")
        return TrainingRecord()


def _shape_from(model_args: dict[str, Any], name: str) -> ModelShape:
    values = {}
    for key, default in dataclasses.asdict(STOCK_DEFAULT_SHAPE).items():
        value = model_args.get(key, default)
        limit = LIMITS.get(key, math.inf)
        is_number = isinstance(value, int | type(default)) and math.isfinite(value)
        if not (is_number and 0 < value <= limit):
            raise InputError(f"{name}: no M3GNet has model_args[{key!r}] = {value!r}. {ADVICE}")
        values[key] = type(default)(value)
    return ModelShape(**values)


def _take(state: dict[str, Any], key: str, shape: tuple[int, ...], name: str) -> Tensor:
    """MatterSim would load a file without `key`, and predict with random weights in its place."""
    tensor = state.pop(key, None)
    if not isinstance(tensor, Tensor):
        problem = "is missing"
    elif tensor.shape != shape:
        problem = f"has the shape {tuple(tensor.shape)}, but model_args imply {tuple(shape)}"
    elif not tensor.isfinite().all():
        problem = "holds NaN or infinite values"
    else:
        return tensor.detach()
    raise InputError(f"{name}: the tensor {key} {problem}. {ADVICE}")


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
