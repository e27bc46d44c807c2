"""MatterSim's loss, and error sums that can be added over micro-batches and ranks."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mpi_train.data.dataset import Dataset
from mpi_train.records import LABELS, LETTERS, Floats, Integers
from mpi_train.tensors import Prediction, Targets

SUM_KINDS = WEIGHTED_HUBER, ABSOLUTE, SQUARED, SQUARED_VIRIAL = range(4)
SUMS_SHAPE = (len(SUM_KINDS), len(LABELS))  # of error sums


@dataclass(frozen=True)
class Loss:
    """The mean Huber loss of energies per atom, force components and stress components in GPa."""

    ratios: tuple[float, float, float] = (1.0, 1.0, 0.1)  # of LABELS
    huber_delta: float = 0.01
    # Whether gradients follow an atom's RMS force error, which no rotation changes. The error sums
    # are of components either way.
    has_force_vectors: bool = False
    energy_delta: float | None = None  # eV/atom, if it is not `huber_delta`

    def coefficient(self, counts: Floats) -> Floats:
        """Dividing by the counts of the whole batch makes the ranks' gradients simply add."""
        return np.array(self.ratios) / np.maximum(counts, 1)

    def __call__(self, prediction: Prediction, targets: Targets) -> tuple[Tensor, Tensor]:
        """This batch's part of the loss, and its error sums."""
        return self.in_detail(prediction, targets)[:2]

    def in_detail(
        self, prediction: Prediction, targets: Targets
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Also the pieces by which two runs are compared: rows of sums, and predictions by kind."""
        predicted = torch.cat([values.flatten() for values in prediction]) * targets.unit
        sizes = [values.numel() for values in prediction]
        by_kind, labels = predicted.split(sizes), targets.values.split(sizes)
        deltas = self.energy_delta or self.huber_delta, self.huber_delta, self.huber_delta
        # An Ascend NPU has no Huber kernel, but this one, which differs by the factor delta.
        parts = [
            delta * functional.smooth_l1_loss(own, label, beta=delta, reduction="none")
            for own, label, delta in zip(by_kind, labels, deltas, strict=True)
        ]
        trained = huber = torch.cat(parts) * targets.weight
        if self.has_force_vectors:
            parts[1] = self._huber_of_vectors(by_kind[1] - labels[1])
            trained = torch.cat(parts) * targets.weight
        loss = (trained * targets.coefficient).sum()
        error = predicted.detach() - targets.values
        squared = error * error
        terms = torch.stack([huber.detach(), error.abs(), squared, squared * targets.to_virial])
        sums = (terms.unsqueeze(1) * targets.present).sum(dim=2)
        return loss, sums, [*sums, *predicted.detach().split(sizes)]

    def _huber_of_vectors(self, errors: Tensor) -> Tensor:
        """[3 atoms]. Each component gets the Huber loss of its atom's RMS error."""
        delta, square = self.huber_delta, (errors * errors).view(-1, 3).mean(dim=1, keepdim=True)
        # One formula for both branches, with no root of 0 to differentiate.
        root = (functional.relu(square - delta * delta) + delta * delta).sqrt()
        return (delta / 2 * (square / root + (root - delta))).expand(-1, 3).flatten()

    def metrics(self, sums: Floats, counts: Floats) -> dict[str, float]:
        """The loss, and the errors of the labels that exist, in eV/atom, eV/Å and GPa."""
        metrics = {"loss": float(self.coefficient(counts) @ sums[WEIGHTED_HUBER])}
        for kind, letter in enumerate(LETTERS):
            if counts[kind]:
                metrics[f"mae_{letter}"] = float(sums[ABSOLUTE, kind] / counts[kind])
                metrics[f"rmse_{letter}"] = float(np.sqrt(sums[SQUARED, kind] / counts[kind]))
        if counts[2]:  # NEP's measure, in eV/atom, over six of the nine components
            metrics["rmse_v"] = float(np.sqrt(sums[SQUARED_VIRIAL, 2] / (counts[2] * 6 / 9)))
        return metrics

    def steadiest_metric(self, metrics: dict[str, float]) -> str:
        """The one by which few frames compare models best. Symmetry can make all forces zero."""
        has_forces = self.ratios[1] and metrics.get("mae_f", 0) > self.huber_delta / 10
        return "mae_f" if has_forces else "loss"


def label_counts(dataset: Dataset, structures: Integers) -> Floats:
    """[LABELS]: how many energies, force components and stress components these structures have."""
    energy, forces, stress = dataset.has_label[structures].T
    components = (
        3 * (dataset.atom_count[structures] - dataset.masked_count[structures])[forces].sum()
    )
    return np.array([energy.sum(), components, 9 * stress.sum()], dtype=np.float64)
