"""How far each mixed-precision path is from fp32."""

import numpy as np
import torch

from mpi_train.data.dataset import Subset
from mpi_train.devices.agreement import relative_error
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.inference.evaluator import Evaluator, Predicted, batcher_for, on_host
from mpi_train.inference.micro_batches import MicroBatches, Shard, default_micro_batch_edges
from mpi_train.loss import Loss, label_counts
from mpi_train.model.files import read_model
from mpi_train.model.m3gnet.backends.choice import make_predictor
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.optim.flat import FlatParameters
from mpi_train.records import Floats
from mpi_train.startup.recipe.precision_trial import MOST_EDGES, trial_frames
from mpi_train.step.gradient import LocalGradient
from mpi_train.step.progress import LossScale
from tools.benchmarks.runs import Benchmark, Rows, read_set
from tools.cards.emulated import EmulatedCard

SETS = ("silicon", "molybdenum", "water30", "alkali", "acac")
WIDE_MODELS_EDGES = 2500
PATHS = {
    "card, bf16": (EmulatedCard(), Precision(torch.bfloat16, emulated=True)),
    "card, fp16": (EmulatedCard(), Precision(torch.float16, emulated=True)),
    "C++, bf16": (Device(), Precision(torch.bfloat16, emulated=True)),
}


def differences(bench: Benchmark) -> Rows:
    """Energies in meV/atom, forces in meV/Å, and the gradient's relative error."""
    for name in bench.sets or SETS:
        model = read_model(bench.model).float()
        edges = WIDE_MODELS_EDGES if model.shape.units > ModelShape.units else MOST_EDGES
        frames = trial_frames(read_set(bench.file(name), bench.flags), edges)
        remove_offset(model, frames)
        exact, exact_gradient = results(model, frames, Device(), FULL_PRECISION)
        for path, (device, precision) in PATHS.items():
            found, gradient = results(model, frames, device, precision)
            energy = 1e3 * (found.energy - exact.energy) / frames.dataset.atom_count[frames.rows]
            yield {
                "data (frames)": f"{name} ({len(energy)})",
                "path": path,
                "energy": f"{energy.mean():.2f} ± {energy.std():.2f}",
                "absolute": np.abs(energy).mean(),
                "forces": 1e3 * np.abs(found.forces - exact.forces).mean(),
                "gradient": f"{relative_error(gradient, exact_gradient):.1%}",
            }


def remove_offset(model: M3GNet, frames: Subset) -> None:
    """As training's refit would. Another DFT code's zero of energy would swamp the gradient."""
    data, rows = frames
    evaluator = Evaluator(
        model, make_predictor(model, Device()), MicroBatches(Device(), MOST_EDGES)
    )
    errors = (data.energy[rows] - evaluator.predict(frames).energy) / data.atom_count[rows]
    model.reference_energies = model.reference_energies + np.median(errors)


def results(
    model: M3GNet, frames: Subset, device: Device, precision: Precision
) -> tuple[Predicted, Floats]:
    """The predictions, and the gradient of a step on all the frames."""
    flat, loss = FlatParameters(model), Loss()
    predictor = make_predictor(model, device, precision)
    micro_batches = MicroBatches(device, default_micro_batch_edges(device, model))
    batcher = batcher_for(model, frames.dataset, device)
    shard = Shard(batcher, frames.rows, loss.coefficient(label_counts(*frames)))
    local, scale = LocalGradient(flat, predictor, loss, micro_batches), LossScale()
    while not local.compute(shard, scale.value).is_finite and scale.back_off():
        pass
    gradient = on_host(flat.gradient) / scale.value
    return Evaluator(model, predictor, micro_batches).predict(frames), gradient


CASES = (differences,)
