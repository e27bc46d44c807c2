"""How strongly the predictions for some structures depend on each weight: their Fisher matrix.

It is the covariance of the gradients that random labels give. Each weight matrix's part is kept
as two Kronecker factors, as in K-FAC (arXiv:1503.05671).
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpi_train.data.dataset import Dataset, Subset
from mpi_train.data.shards import cost_of, split_into_micro_batches
from mpi_train.inference.evaluator import Evaluator, batcher_for
from mpi_train.inference.micro_batches import Shard
from mpi_train.loss import Loss
from mpi_train.optim.flat import FlatParameters, StateTensors
from mpi_train.optim.whitening import TINY, mean_diagonal
from mpi_train.parallel.group import Group
from mpi_train.records import GPA_PER_EV_A3, Floats, Integers
from mpi_train.step.gradient import LocalGradient
from mpi_train.tensors import Graphs, Prediction, Predictor

EDGES_PER_GRADIENT = 1200
FAR = 1e4  # beyond any prediction, so that only a random label's sign counts
SIGNS = Loss(huber_delta=1.0)  # its gradient is that of the absolute errors


@dataclass(frozen=True)
class GradientProbe:
    """Gradients of the starting model, which are not stepped along."""

    group: Group
    evaluator: Evaluator
    flat: FlatParameters
    between_rounds: Callable[[], None]

    def predicting_with(self, predictor: Predictor) -> "GradientProbe":
        evaluator = dataclasses.replace(self.evaluator, predictor=predictor)
        return dataclasses.replace(self, evaluator=evaluator)

    def own_parts(self, parts: list[Integers]) -> Iterator[tuple[int, Integers]]:
        return ((n, rows) for n, rows in enumerate(parts) if n % self.group.size == self.group.rank)

    def compute(self, frames: Subset, loss: Loss, coefficient: Floats) -> Floats | None:
        """Into `flat.gradient`. Returns the error sums, or None if anything is not finite."""
        model, micro_batches = self.evaluator.model, self.evaluator.micro_batches
        shard = Shard(
            batcher_for(model, frames.dataset, micro_batches.device), frames.rows, coefficient
        )
        result = LocalGradient(self.flat, self.evaluator.predictor, loss, micro_batches).compute(
            shard
        )
        return result.sums if result.is_finite else None


class Softened(NamedTuple):
    """A Predictor by which a structure counts less where its forces are large."""

    predictor: Predictor

    @property
    def backend(self) -> str:
        return self.predictor.backend

    def __call__(self, graphs: Graphs, *, train: bool) -> Prediction:
        energy, forces, stress = self.predictor(graphs, train=train)
        squares = (forces.detach() * forces.detach()).mean(dim=1)
        sums, atoms = (
            squares.new_zeros(len(energy)).index_add(0, graphs.structure, values)
            for values in (squares, torch.ones_like(squares))
        )
        weight = 1 / (1 + (sums / atoms.clamp(min=1)).sqrt())  # with the RMS force in eV/Å
        of_atoms = weight.index_select(0, graphs.structure)
        return Prediction(
            energy * weight, forces * of_atoms[:, None], stress * weight[:, None, None]
        )


def measure_fisher(probe: GradientProbe, frames: Subset) -> StateTensors:
    """The matrix per structure, by parameter name, on the root's host only. Collective.

    "level" is each matrix's or other parameter's mean diagonal element. "left" and "right" are the
    matrices' factors, with a mean diagonal element of `level`. A few structures have gradients
    far larger than the rest, so each gradient counts equally, and the level is their median.
    """
    probe = probe.predicting_with(Softened(probe.evaluator.predictor))
    gradients = _as_matrices(probe.flat)
    factors = {
        side: {
            name: part.new_zeros(len(part), part.shape[axis], part.shape[axis])
            for name, part in gradients.items()
            if probe.flat.is_matrix(name)
        }
        for side, axis in (("left", 1), ("right", 2))
    }

    def work() -> list[Tensor]:
        levels = []
        parts = split_into_micro_batches(frames.rows, cost_of(*frames), EDGES_PER_GRADIENT)
        for number, rows in probe.own_parts(parts):
            labelled = _with_random_labels(probe.evaluator, Subset(frames.dataset, rows), number)
            if probe.compute(Subset.whole(labelled), SIGNS, np.ones(3)) is not None:
                levels.append(_absorb(gradients, factors).cpu() / len(rows))
        return levels

    own = probe.group.each(work)
    probe.between_rounds()
    levels = [row for rows in probe.group.gather(own) for row in rows]
    summed = {
        side: {
            name: torch.from_numpy(probe.group.sum_on_root(part.cpu().numpy()))
            for name, part in parts.items()
        }
        for side, parts in factors.items()
    }
    if not levels:
        return {}
    medians = (
        torch.stack(levels).median(dim=0).values.split([len(part) for part in gradients.values()])
    )
    level = {name: part.view(-1, 1, 1) for name, part in zip(gradients, medians, strict=True)}
    return {"level": level} | {
        side: {name: part * (level[name] / mean_diagonal(part)) for name, part in parts.items()}
        for side, parts in summed.items()
    }


def weighted_sum(terms: list[tuple[float, StateTensors]]) -> StateTensors:
    total: StateTensors = {}
    for weight, fisher in terms:
        for kind, parts in fisher.items():
            sums = total.setdefault(kind, {})
            sums |= {name: weight * part + sums.get(name, 0) for name, part in parts.items()}
    return total


def _as_matrices(flat: FlatParameters) -> dict[str, Tensor]:
    """The gradient's views [matrices, rows, columns]. A bias or a table is one row."""
    return {
        name: part.view(-1, *part.shape[-2:]) if flat.is_matrix(name) else part.view(1, 1, -1)
        for name, part in flat.by_name(flat.gradient).items()
    }


def _absorb(gradients: dict[str, Tensor], factors: StateTensors) -> Tensor:
    """Returns each matrix's mean square."""
    levels = []
    for name, gradient in gradients.items():
        level = (gradient * gradient).mean(dim=(1, 2), keepdim=True)
        levels.append(level.flatten())
        if name in factors["left"]:
            unit = gradient / (level + TINY).sqrt()
            factors["left"][name].baddbmm_(unit, unit.mT)
            factors["right"][name].baddbmm_(unit.mT, unit)
    return torch.cat(levels)


def _with_random_labels(evaluator: Evaluator, frames: Subset, seed: int) -> Dataset:
    """Weighted so that a structure counts once."""
    data, random = frames.dataset.select(frames.rows), np.random.RandomState(seed)
    whole, atoms = Subset.whole(data), data.atom_count
    by_label = np.broadcast_arrays(1.0, 1 / np.sqrt(3 * atoms), SIGNS.ratios[2] / 3)
    references = data.sum_by_element(whole.rows, evaluator.model.reference_energies)

    def signs(like: Floats) -> Floats:
        return random.choice((-FAR, FAR), like.shape)

    return dataclasses.replace(
        data,
        energy=references + atoms * signs(data.energy),
        forces=signs(data.forces),
        stress=signs(data.stress) / GPA_PER_EV_A3,
        has_label=np.column_stack([np.ones((len(data), 2), bool), data.pbc.all(axis=1)]),
        weights=np.column_stack(by_label),
    )
