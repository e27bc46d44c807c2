"""From a NEP's gradient by edge to forces and stress, or to a layer for large structures."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mpi_train.kernels.tape import Tensors
from mpi_train.model.nep.network import Network
from mpi_train.model.potential import LayerRun
from mpi_train.tensors import Graphs, Prediction


@dataclass(frozen=True)
class NepPredictor:
    network: Network
    is_on_host: bool  # where sizes may follow the data, since reading it costs no wait
    backend = "plain"

    def __call__(self, graphs: Graphs, *, train: bool) -> Prediction:
        with torch.set_grad_enabled(train):
            energies, gradients = self.network.energies_and_gradients(graphs, self.is_on_host)
            atoms = len(energies)
            forces, virials = energies.new_zeros(3, atoms), energies.new_zeros(atoms, 3, 3)
            for rows, values in gradients:
                forces = forces.index_add(1, rows.centre, values.sum(dim=2))
                forces = forces - _summed(values, rows.neighbour, atoms)
                vector = (rows.direction * rows.length).transpose(0, 1)
                of_rows = torch.bmm(vector, values.permute(1, 2, 0))
                virials = virials.index_add(0, rows.centre, of_rows)
            by_atom = torch.cat([energies.unsqueeze(1), virials.flatten(1)], dim=1)
            totals = by_atom.new_zeros(len(graphs.inverse_volume), 10)
            energy, virial = totals.index_add(0, graphs.structure, by_atom).split([1, 9], dim=1)
            stress = virial * graphs.inverse_volume.unsqueeze(1)
            return Prediction(energy.squeeze(1), forces.T, stress.unflatten(1, (3, 3)))

    @torch.no_grad()
    def layer_run(self, number: int, graphs: Graphs, inputs: Tensors) -> LayerRun:
        graphs, edges = graphs._replace(vector=inputs[0]), len(graphs.centre)
        energies, gradients = self.network.energies_and_gradients(graphs, self.is_on_host)

        def pull_back(adjoints: Tensors) -> Tensors:
            radial, angular = (
                _summed(values * adjoints[0].index_select(0, rows.centre), rows.edge, edges)
                for rows, values in gradients
            )
            return ((radial + angular).T,)

        return LayerRun((energies.unsqueeze(1),), pull_back)


def _summed(values: Tensor, index: Tensor, size: int) -> Tensor:
    """[3, rows, width] to [3, size]."""
    return values.new_zeros(3, size).index_add(1, index, values.flatten(1))
