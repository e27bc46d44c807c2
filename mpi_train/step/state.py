"""All that one model's training has achieved. Its ranks hold the same, but for `owners`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpi_train.config.resolved import Settings
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.loss import Loss
from mpi_train.model.potential import Potential
from mpi_train.optim.flat import FlatParameters, StateTensors, relative_rates
from mpi_train.optim.optimizer import Optimizer, OuterOptimizer, Variant
from mpi_train.optim.schedule import count_plateaus
from mpi_train.optim.snes import Snes, evolving_part
from mpi_train.optim.soap import SoapSettings
from mpi_train.parallel.group import Group
from mpi_train.parallel.world import World
from mpi_train.records import Floats
from mpi_train.run_folder.checkpoints import SavedTensors, Snapshot
from mpi_train.step.progress import LossScale, Progress


def choose_trained(model: Potential, config: TrainConfig | Settings) -> None:
    is_trained = {"readout": True, "scale": config.trainable_scale, "shift": config.trainable_shift}
    roles = model.roles()
    for name, parameter in model.named_parameters():
        role = roles[name]
        parameter.requires_grad_(is_trained.get(role.part, role.block >= config.freeze_blocks))


def _new_optimizer(
    model: Potential, settings: Settings, train: Subset, whitening: StateTensors
) -> Optimizer:
    if settings.optimizer == "snes":
        flat, size = evolving_part(model, train.elements(), settings.loss_ratios[0] > 0)
        sigma = (settings.snes_sigma * size).to(flat.weights.device)
        snes = Snes(flat, sigma, settings.population, settings.seed)
        return Optimizer(flat, max_gradient_norm=0, ema_decay=settings.ema_decay, rule=snes)
    choose_trained(model, settings)
    flat, clip, decay = FlatParameters(model), settings.max_gradient_norm, settings.weight_decay
    intervals = settings.soap_covariance_interval, settings.soap_search_interval
    soap = SoapSettings(
        settings.soap_momentum, settings.soap_damping, *intervals, settings.soap_pull
    )
    rates = relative_rates(flat).to(flat.weights) if settings.layer_rates else None
    rule, pulls = settings.optimizer, settings.drift_target > 0
    return Optimizer(flat, clip, settings.ema_decay, rule, decay, whitening, soap, rates, pulls)


def _on_host(tensors: StateTensors) -> StateTensors:
    return {
        kind: {name: part.cpu() for name, part in parts.items()} for kind, parts in tensors.items()
    }


class TrainingState:
    """The data's order and the learning rate follow from the step, so they need no state."""

    def __init__(
        self, model: Potential, settings: Settings, train: Subset, whitening: StateTensors
    ) -> None:
        """`whitening` may be empty."""
        self.model, self.settings = model, settings
        self.optimizer = _new_optimizer(model, settings, train, whitening)
        self.flat = self.optimizer.flat
        weights = self.flat.weights
        self.start_weights = weights.clone()  # a restored state overwrites the others
        self.best_weights = weights.clone()
        self.outer = OuterOptimizer(weights, settings.sync_every > 1, settings.outer_steps)
        rounds_on_the_wire = settings.exchange_dtype != "fp32"
        self.wire_residual = torch.zeros(len(weights) * rounds_on_the_wire)  # on the host
        self.owners: Group | None = None  # ranks that each hold a part of the rule's tensors
        self.local_rate_factor = 1.0  # of steps that hosts take side by side
        self.loss_scale = LossScale()
        self.progress = Progress.at_the_start(settings)
        self._plateaus: tuple[object, int] = (None, 0)  # the last row that was counted, the count

    @property
    def steps_taken(self) -> int:
        return self.progress.steps_taken(self.settings)

    @property
    def loss(self) -> Loss:
        """The one that is trained on."""
        settings, progress = self.settings, self.progress
        energy, forces, stress = np.multiply(settings.loss_ratios, progress.loss_factors)
        # By whole epochs, since a batch is prepared before the step before it has been taken.
        energy *= settings.energy_loss_growth ** ((progress.epoch + 0.5) / progress.planned_epochs)
        is_vector = settings.force_error == "vector"
        return Loss(
            (energy, forces, stress), settings.huber_delta, is_vector, settings.energy_huber_delta
        )

    def learning_rate(self, step: int) -> float:
        settings, progress = self.settings, self.progress
        last = progress.history[-1] if progress.history else None
        if settings.scheduler == "plateau" and last is not self._plateaus[0]:
            # Once per epoch, since the history may be long.
            self._plateaus = last, count_plateaus(progress.scores, settings.step_size)
        factor = progress.schedule(settings, self._plateaus[1]).factor(step)
        return settings.lr * progress.lr_factor * factor

    def prepare_update(self, loss_scale: float, norm: float | None) -> Variant:
        """The host's part of the next update."""
        lr = self.learning_rate(self.steps_taken)
        return self.optimizer.prepare(lr * self.local_rate_factor, loss_scale, norm, self._pull(lr))

    def _pull(self, lr: float) -> float:
        """The part of the way to the start that an update takes, to undo the excess drift.

        The drift is that of the averaged weights, so a quicker pull than they follow would swing.
        """
        progress, settings = self.progress, self.settings
        if not (excess := progress.excess_drift(settings, progress.epoch)):
            return 0.0
        per_step = min(
            1 / settings.steps_per_epoch, 1 - self.optimizer.averaging_decay(self.steps_taken)
        )
        # It fades with the rate, or the last steps could not mend what it does to the fit.
        return excess * per_step * lr / max(lr, progress.history[-1]["lr"])

    @contextlib.contextmanager
    def predicting_with(self, weights: Tensor, references: Floats) -> Iterator[None]:
        """Another model's weights and reference energies, such as the start's or a member's."""
        in_use = self.model.reference_energies  # changed in place: batches are built from it
        own, in_use[:] = in_use.copy(), references
        try:
            with self.flat.replaced_by(weights):
                yield
        finally:
            in_use[:] = own

    def close_epoch(self, row: dict[str, Any], loss_parts: list[float]) -> None:
        self.progress.close_epoch(row)
        # Early stopping counts the epochs since the lowest loss.
        prefers_late = self.settings.prefers_late_epochs and not self.settings.early_stop_patience
        if self.progress.note_if_best(loss_parts, prefers_late):
            self.best_weights.copy_(self.optimizer.averaged_weights)

    def snapshot(self, hosts: list[SavedTensors], rule: StateTensors | None = None) -> Snapshot:
        """On a CPU, its tensors are views that change with the next step. See `gather`."""
        shared = self._pack(self._shared_tensors() | (rule or {}))
        return {**shared, "progress": self.progress.to_json(), "hosts": hosts}

    def host_snapshots(self) -> list[SavedTensors]:
        """What the slow-link options let differ by host, for a rank that trains alone."""
        return [self._pack_host()] if self._host_tensors() else []

    def gather(self, ranks: World) -> tuple[list[SavedTensors], StateTensors]:
        """On rank 0, all hosts' own tensors and all owners', for its `snapshot`. Collective."""
        rule: StateTensors = {}
        owned = ranks.each(lambda: _on_host(self.optimizer.rule.tensors() if self.owners else {}))
        for tensors in self.owners.gather_tensors(owned) if self.owners else ():
            for kind, parts in tensors.items():
                rule.setdefault(kind, {}).update(parts)
        # Each host's optimizer is several exchanges' worth, so a planned run keeps only the first.
        if self.settings.hosts or not (len(self.wire_residual) or self.settings.sync_every > 1):
            return [], rule
        packed = ranks.each(lambda: self._pack_host(rule) if ranks.host.is_root else None)
        return list(filter(None, ranks.gather_tensors(packed))), rule

    def restore(self, snapshot: Snapshot) -> None:
        self.progress = Progress.from_json(snapshot["progress"])
        self._unpack(snapshot, self._shared_tensors())

    def restore_host(self, hosts: list[SavedTensors], ranks: World) -> None:
        """On another number of hosts, all take host 0's optimizer, and it takes all residuals."""
        host = ranks.host_of_rank[ranks.rank]
        if len(hosts) == ranks.host_count:
            self._unpack(hosts[host], self._host_tensors())
            self.wire_residual /= self._scale_of_saved_residual
        elif host == 0 and len(self.wire_residual):
            for saved in hosts:
                residual = self.flat.joined(saved["tensors"]["wire_residual"])
                self.wire_residual += residual / self._scale_of_saved_residual

    @property
    def _scale_of_saved_residual(self) -> float:
        """A checkpoint has that of gradients times the loss scale, if one was ever used."""
        is_plain = self.settings.sync_every > 1 or self.loss_scale.is_unused
        return 1.0 if is_plain else self.loss_scale.value

    def _pack_host(self, rule: StateTensors | None = None) -> SavedTensors:
        scaled = self._by_name(wire_residual=self.wire_residual * self._scale_of_saved_residual)
        return self._pack(self._host_tensors(rule) | scaled)

    def _shared_tensors(self) -> StateTensors:
        own = self._by_name(best_weights=self.best_weights, **self.outer.tensors())
        return self.optimizer.tensors() | own

    def _host_tensors(self, rule: StateTensors | None = None) -> StateTensors:
        tensors = self._by_name(wire_residual=self.wire_residual)
        if self.settings.sync_every > 1:
            tensors |= rule or self.optimizer.rule.tensors()
        return tensors

    def _by_name(self, **flats: Tensor) -> StateTensors:
        return {kind: self.flat.by_name(flat) for kind, flat in flats.items() if len(flat)}

    def _pack(self, tensors: StateTensors) -> SavedTensors:
        return {
            "loss_scale": dataclasses.asdict(self.loss_scale),
            "updates": self.optimizer.updates,
            "tensors": _on_host(tensors),
        }

    def _unpack(self, saved: SavedTensors, tensors: StateTensors) -> None:
        self.loss_scale = LossScale(**saved["loss_scale"])
        self.optimizer.updates = saved["updates"]
        for kind, parts in tensors.items():
            for name, part in parts.items():
                part.copy_(saved["tensors"][kind][name])
        self.optimizer.rule.refresh()
