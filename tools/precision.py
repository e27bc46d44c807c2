"""How far each mixed-precision path is from fp32: python -m tools.precision MODEL FILE..."""

import argparse
from collections.abc import Iterator

import numpy as np
import torch
from mpi_train.startup.checks.precision_trial import MOST_EDGES, trial_frames

from mpi_train.config.reading import ReadOptions
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.data.readers import ReadNotes, find_sources, read_frames
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.inference.evaluator import Evaluator, Predicted, batcher_for, on_host
from mpi_train.inference.micro_batches import MicroBatches, Shard, default_micro_batch_edges
from mpi_train.loss import Loss, label_counts
from mpi_train.model.files import read_model
from mpi_train.model.m3gnet.backends.choice import make_predictor
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.pretrained import find_model
from mpi_train.optim.flat import FlatParameters
from mpi_train.optim.loss_scale import LossScale
from mpi_train.records import Floats
from mpi_train.step.gradient import LocalGradient
from mpi_train.tables import format_table
from tools.emulated_card import EmulatedCard

PATHS = {
    "card, bf16": (EmulatedCard(), Precision(torch.bfloat16, emulated=True)),
    "card, fp16": (EmulatedCard(), Precision(torch.float16, emulated=True)),
    "C++, bf16": (Device(), Precision(torch.bfloat16, emulated=True)),
}


def rows_for(model_name: str, path: str, edges: int) -> Iterator[list[str]]:
    model = read_model(find_model(model_name)).float()
    read = list(read_frames(find_sources([path]), ReadOptions(), ReadNotes()))
    frames = trial_frames(Subset.whole(dataset_from_frames(read, model.shape.cutoff)), edges)
    atoms = frames.dataset.atom_count[frames.rows]
    remove_offset(model, frames)
    exact, exact_gradient = results(model, frames, Device(), FULL_PRECISION)
    for name, (device, precision) in PATHS.items():
        found, gradient = results(model, frames, device, precision)
        energy = 1e3 * (found.energy - exact.energy) / atoms
        yield [
            f"{path} ({len(atoms)})",
            name,
            f"{energy.mean():.2f} ± {energy.std():.2f}",
            f"{np.abs(energy).mean():.2f}",
            f"{1e3 * np.abs(found.forces - exact.forces).mean():.1f}",
            f"{np.linalg.norm(gradient - exact_gradient) / np.linalg.norm(exact_gradient):.1%}",
        ]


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
    return Evaluator(model, predictor, micro_batches).predict(frames), on_host(
        flat.gradient
    ) / scale.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--edges", type=int, default=MOST_EDGES, help="to take from each file")
    arguments = parser.parse_args()
    header = ["data (frames)", "path", "energy, meV/atom", "absolute", "forces, meV/Å", "gradient"]
    tables = (rows_for(arguments.model, path, arguments.edges) for path in arguments.files)
    rows = [row for table in tables for row in table]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
