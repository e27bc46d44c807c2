"""Predictions and errors of one model, without mixed precision."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpi_train.config.hardware import HardwareOptions
from mpi_train.console import logger
from mpi_train.data.batching import Batcher, HostBatch
from mpi_train.data.dataset import Dataset, Subset
from mpi_train.data.domains import Domain
from mpi_train.data.shards import cost_of, share_in_order
from mpi_train.devices.capture import Work, addresses_of
from mpi_train.devices.device import Device
from mpi_train.inference.domain_results import AtomResults, per_volume
from mpi_train.inference.micro_batches import (
    MicroBatches,
    Shard,
    default_micro_batch_edges,
    ladder_for,
)
from mpi_train.inference.pieces import DomainPredictor, piece_limit, predictor_on
from mpi_train.loss import SUMS_SHAPE, Loss, label_counts
from mpi_train.model.potential import Potential, dtype_of
from mpi_train.parallel.group import Group
from mpi_train.records import Floats
from mpi_train.tensors import Batch, Predictor


class Predicted(NamedTuple):
    """On the host, in the order of the structures that were asked for."""

    energy: Floats  # [structures], eV, with the reference energies
    forces: Floats  # [atoms, 3], eV/Å
    stress: Floats  # [structures, 3, 3], eV/Å³, ASE's sign

    @classmethod
    def of_one(cls, found: AtomResults, cell: Floats) -> "Predicted":
        stress = per_volume(found.virial, cell)
        return cls(found.energies.sum(keepdims=True), found.forces, stress[None])

    @classmethod
    def joined(cls, parts: list["Predicted"]) -> "Predicted":
        nothing = cls(np.zeros(0), np.zeros((0, 3)), np.zeros((0, 3, 3)))
        return cls(*(np.concatenate(column) for column in zip(nothing, *parts, strict=True)))


def batcher_for(model: Potential, dataset: Dataset, device: Device) -> Batcher:
    cutoff, dtype = model.shape.threebody_cutoff, dtype_of(model)
    return Batcher(dataset, cutoff, model.reference_energies, device, dtype)


def on_host(values: Tensor) -> Floats:
    return values.detach().cpu().numpy().astype(np.float64)


@dataclass(frozen=True)
class Evaluator:
    model: Potential
    predictor: Predictor
    micro_batches: MicroBatches

    def predict(
        self,
        subset: Subset,
        singly: dict[int, AtomResults] | None = None,
        limit: int | None = None,
        per_atom: bool = False,
    ) -> Predicted:
        """On this rank alone. A structure above `limit`, or the memory's, goes piece by piece.

        `singly` has results by their place in `subset`, and gains those, or with `per_atom` all.
        """
        (dataset, rows), parts, start = subset, [], 0
        singly = {} if singly is None else singly
        limit = limit or piece_limit(self.model, self.predictor, self.micro_batches.device)
        is_single = per_atom | (cost_of(*subset) > limit)
        if places := np.setdiff1d(np.flatnonzero(is_single), list(singly)).tolist():
            by_domain = self.by_domain(limit)
            for place in places:
                singly[place] = by_domain(Domain.whole(dataset, rows[place])).by_atom(per_atom)
        for place in sorted(singly):
            parts.append(self._predict_in_batches(Subset(dataset, rows[start:place])))
            parts.append(Predicted.of_one(singly[place], dataset.cell[rows[place]]))
            start = place + 1
        return Predicted.joined([*parts, self._predict_in_batches(Subset(dataset, rows[start:]))])

    def by_domain(self, limit: int | None = None) -> DomainPredictor:
        """With the present weights."""
        return DomainPredictor(self.model, self.predictor, self.micro_batches.device, limit)

    def _predict_in_batches(self, subset: Subset) -> Predicted:
        dataset = subset.dataset

        def work(batches: Iterator[HostBatch]) -> Predicted:
            parts = []
            for batch in batches:
                rows = batch.structures
                found = self.predictor(batch.to(self.micro_batches.device).graphs, train=False)
                energy, forces, stress = map(on_host, found)  # longer where the batch is padded
                references = dataset.sum_by_element(rows, self.model.reference_energies)
                atoms = dataset.atom_count[rows].sum()
                parts.append(
                    Predicted(energy[: len(rows)] + references, forces[:atoms], stress[: len(rows)])
                )
            return Predicted.joined(parts)

        return self.micro_batches.run(
            Shard(batcher_for(self.model, dataset, self.micro_batches.device), subset.rows), work
        )

    def predict_together(
        self, group: Group, subset: Subset, speeds: Floats | None = None
    ) -> Predicted:
        """Predicts on all ranks. Collective, and the result is empty except on the root."""
        own = _own_part(group, subset, speeds)
        return Predicted.joined(group.gather(group.each(lambda: self.predict(own))))

    def score(
        self,
        group: Group,
        subset: Subset,
        loss: Loss,
        between_micro_batches: Callable[[], None] = lambda: None,
        speeds: Floats | None = None,
    ) -> dict[str, float]:
        """The errors of `subset`, the same on every rank. Collective."""
        return self.score_in_parts(group, subset, loss, 1, between_micro_batches, speeds)[0]

    def score_in_parts(
        self,
        group: Group,
        subset: Subset,
        loss: Loss,
        parts: int,
        between_micro_batches: Callable[[], None],
        speeds: Floats | None,
    ) -> tuple[dict[str, float], list[float]]:
        """Like `score`, and also what each part adds to the loss. Frames go to them in turn."""
        predictor = self.predictor

        def errors(batch: Batch) -> list[Tensor]:
            _, sums, details = loss.in_detail(predictor(batch.graphs, train=False), batch.targets)
            return [sums, *details]

        one_pass = Work(
            (id(predictor), addresses_of(self.model.named_parameters()), loss),
            errors,
            used_outputs=1,
        )

        def work(batches: Iterator[HostBatch]) -> Floats:
            sums: list[Tensor] = []
            for host_batch in batches:
                between_micro_batches()
                sums += self.micro_batches.compute(one_pass, host_batch)
            return on_host(torch.stack(sums)).sum(axis=0) if sums else np.zeros(SUMS_SHAPE)

        batcher = batcher_for(self.model, subset.dataset, self.micro_batches.device)
        batcher = replace(batcher, ladder=self.micro_batches.ladder)
        own = _own_part(group, subset, speeds).rows
        shards = [
            Shard(batcher, own[np.isin(own, subset.rows[part::parts])]) for part in range(parts)
        ]
        found = group.each(lambda: [self.micro_batches.run(shard, work) for shard in shards])
        sums, counts = group.stack(np.array(found)).sum(axis=0), label_counts(*subset)
        losses = [loss.metrics(part, counts)["loss"] for part in sums]
        return loss.metrics(sums.sum(axis=0), counts), losses


def evaluator_on(device: Device, model: Potential, options: HardwareOptions) -> Evaluator:
    """Moves `model` to the device, and checks the kernels there."""
    predictor = predictor_on(device, model, options)
    limit = options.micro_batch_edges or default_micro_batch_edges(device, model)
    micro_batches = MicroBatches(device, limit, ladder_for(device, model, options))
    return Evaluator(model, predictor, micro_batches)


def log_kernels(group: Group, backend: str) -> None:
    """Names those in use. Collective. Ranks may differ, since all give the same results."""
    names = group.gather(backend)
    if len(set(names)) == 1:
        logger.info(f"Kernels: {names[0]}")
    elif names:
        logger.info(f"Kernels, by rank: {', '.join(names)}")


def _own_part(group: Group, subset: Subset, speeds: Floats | None = None) -> Subset:
    speeds = np.ones(group.size) if speeds is None else speeds
    return Subset(subset.dataset, subset.rows[share_in_order(cost_of(*subset), speeds)[group.rank]])
