"""A second kind of potential, which shares nothing with M3GNet but `Potential`.

Under mpirun, this trains and uses it as the plan in its argument says.
"""

import json
import sys
from dataclasses import asdict, dataclass

import ase.io
import numpy as np
import torch
from torch import nn

from mpi_train.cli.commands import train
from mpi_train.config.predict import PredictOptions
from mpi_train.config.train import TrainConfig
from mpi_train.devices.precision import FULL_PRECISION
from mpi_train.inference.prediction import load_models, predict
from mpi_train.launcher import start_mpi
from mpi_train.model.autograd import PlainPredictor, plain_layer_run
from mpi_train.model.files import KINDS
from mpi_train.model.potential import Layers, Role
from mpi_train.model.record import TrainingRecord
from mpi_train.parallel.world import join_world
from mpi_train.session import open_session
from mpi_train.stop_signals import StopRequest
from tests.structures import frame_of

GAUSSIANS, HIDDEN = 8, 8


@dataclass(frozen=True)
class PairShape:
    cutoff: float = 4.0
    threebody_cutoff: float = 0.0
    max_z: int = 79


class PairPotential(nn.Module):
    """An edge gives its centre (1 - r/cutoff)² (mix[Zi] + mix[Zj]) · tanh(curves @ gaussians)."""

    description, citations, cpu_pass_edges = "A pair potential", (), 400

    def __init__(self, shape):
        super().__init__()
        self.shape, self.record = shape, TrainingRecord()
        self.reference_energies = np.zeros(shape.max_z + 1)
        self.curves = nn.Parameter(torch.zeros(HIDDEN, GAUSSIANS, dtype=torch.float64))
        self.mix = nn.Parameter(torch.zeros(shape.max_z + 1, HIDDEN, dtype=torch.float64))

    def atom_energies(self, vector, graphs):
        length, cutoff = vector.norm(dim=1, keepdim=True), self.shape.cutoff
        centres = torch.linspace(0.5, cutoff, GAUSSIANS, dtype=vector.dtype).to(vector.device)
        hidden = torch.tanh(torch.exp(-2 * (length - centres) ** 2) @ self.curves.T)
        mix = self.mix[graphs.numbers[graphs.centre]] + self.mix[graphs.numbers[graphs.neighbour]]
        pairs = ((1 - length / cutoff) ** 2 * mix * hidden).sum(dim=1)
        return pairs.new_zeros(len(graphs.numbers)).index_add(0, graphs.centre, pairs)

    def forward(self, vector, graphs, precision):
        per_atom = self.atom_energies(vector, graphs)
        return torch.zeros_like(graphs.inverse_volume).index_add(0, graphs.structure, per_atom)

    def roles(self):
        return {"curves": Role(is_matrix=True), "mix": Role("readout")}

    @classmethod
    def blank(cls, config):
        return cls(PairShape(config.cutoff or PairShape.cutoff))

    def suited_to(self, train, sample, config):
        return self

    def with_new_weights(self, sample, seed):
        model, generator = PairPotential(self.shape), torch.Generator().manual_seed(seed)
        for values in model.state_dict().values():
            values.normal_(0, 0.3, generator=generator)
        return model

    @classmethod
    def from_checkpoint(cls, checkpoint, name):
        model = cls(PairShape(**checkpoint["shape"]))
        model.load_state_dict(checkpoint["weights"])
        model.reference_energies = checkpoint["references"].numpy().copy()
        model.record = TrainingRecord.from_plain_values(checkpoint["record"])
        return model

    def as_checkpoint(self):
        return {
            "shape": asdict(self.shape),
            "weights": {name: values.cpu() for name, values in self.state_dict().items()},
            "references": torch.tensor(self.reference_energies),
            "record": self.record.as_plain_values(),
        }

    def predictor(self, device, precision=FULL_PRECISION, kernels="auto"):
        return PlainPredictor(self, precision)

    def layers(self, predictor):
        def run(number, graphs, inputs):
            return plain_layer_run(lambda own: (self.atom_energies(own, graphs)[:, None],), inputs)

        return Layers(run)

    def values_in_training(self):
        return 30 * HIDDEN

    def values_in_prediction(self, predictor):
        return 10 * HIDDEN

    def fit_isolated_atoms(self, numbers, energies, held, tolerance):
        """A lone atom has no pair, so only its reference energy counts."""


def predict_file(session, model, source, target):
    world, options, found = session.world, PredictOptions(dtype="float64"), []
    models = load_models(world, [model])
    frames = map(frame_of, ase.io.read(source, ":", parallel=False))
    predict(world, session.device_for(options), models, frames, options, found.extend)
    world.on_root(lambda: ase.io.write(target, found, parallel=False))


def main():
    KINDS["m3gnet"] = PairPotential
    start_mpi()
    with open_session(join_world(), StopRequest()) as session:
        for command, arguments in json.loads(sys.argv[1]):
            if command == "train":
                train.run(session, TrainConfig(**arguments))
            else:
                predict_file(session, **arguments)


if __name__ == "__main__":
    main()
