"""All that a run has achieved. Every rank holds the same state, so any one can stand in."""

import dataclasses
import json
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpi_train.config.train import TrainConfig
from mpi_train.loss import Loss
from mpi_train.model.m3gnet import M3GNet
from mpi_train.model.stock_files import checkpoint_from_model
from mpi_train.optim.flat import FlatParameters, StateTensors
from mpi_train.optim.loss_scale import LossScale
from mpi_train.optim.optimizer import Optimizer
from mpi_train.optim.outer import OuterOptimizer
from mpi_train.optim.schedule import Schedule, count_plateaus
from mpi_train.step.progress import Progress

# The keys of MatterSim's validation_metrics, by ours.
STOCK_METRICS = {"loss": "loss", "mae_e": "MAE_energy", "mae_f": "MAE_force", "mae_s": "MAE_stress"}


def choose_trained(model: M3GNet, config: TrainConfig) -> None:
    model.freeze(config.freeze_blocks)
    model.scale.requires_grad_(config.trainable_scale)
    model.shift_correction.requires_grad_(config.trainable_shift)


class TrainingState:
    """The data's order and the learning rate follow from the step, so they need no state."""

    def __init__(
        self, model: M3GNet, config: TrainConfig, frames: int, whitening: StateTensors
    ) -> None:
        """`config` has its recipe filled in. `whitening` may be empty."""
        assert config.batch_size is not None
        self.model, self.config, self.batch_size = model, config, min(config.batch_size, frames)
        self.steps_per_epoch = -(-frames // self.batch_size)
        self._choose_trained()
        self.flat = FlatParameters(model)
        self.optimizer = self._new_optimizer(whitening)
        self.start_weights = self.flat.weights.clone()  # a restored state overwrites the others
        self.best_weights = self.flat.weights.clone()
        weights = self.flat.weights
        has_outer = config.outer_steps or config.sync_every > 1
        self.outer = OuterOptimizer(weights, bool(config.outer_steps)) if has_outer else None
        rounds_on_the_wire = config.exchange_dtype == "bf16"
        self.wire_residual = torch.zeros(len(weights) * rounds_on_the_wire)  # on the host
        self.loss_scale = LossScale()
        self.progress = Progress(planned_epochs=config.epochs)
        self._plateaus: tuple[object, int] = (None, 0)  # the last row that was counted, the count

    def _choose_trained(self) -> None:
        choose_trained(self.model, self.config)

    def _new_optimizer(self, whitening: StateTensors) -> Optimizer:
        config = self.config
        assert config.optimizer is not None
        clip, decay = config.max_gradient_norm or 0.0, config.weight_decay or 0.0
        return Optimizer(self.flat, clip, config.ema_decay, config.optimizer, decay, whitening)

    @property
    def steps_taken(self) -> int:
        return self.progress.epoch * self.steps_per_epoch + self.progress.step

    @property
    def steps_left(self) -> int:
        return self.config.epochs * self.steps_per_epoch - self.steps_taken

    @property
    def has_stalled(self) -> bool:
        """Whether --early_stop_patience has run out. Raising --epochs renews it."""
        progress, patience = self.progress, self.config.early_stop_patience
        since = max(progress.best_epoch, progress.raised_at_step // self.steps_per_epoch)
        return patience is not None and progress.epoch - since >= patience

    @property
    def is_finished(self) -> bool:
        return self.progress.epoch >= self.config.epochs or self.has_stalled

    @property
    def loss(self) -> Loss:
        """The one that is trained on."""
        config, progress = self.config, self.progress
        energy, forces, stress = np.multiply(config.loss_ratios, progress.loss_factors)
        assert config.energy_loss_growth is not None
        # By whole epochs, since a batch is prepared before the step before it has been taken.
        energy *= config.energy_loss_growth ** ((progress.epoch + 0.5) / progress.planned_epochs)
        return Loss((energy, forces, stress), config.huber_delta, config.force_error == "vector")

    @property
    def schedule(self) -> Schedule:
        config, progress = self.config, self.progress
        assert config.scheduler is not None and config.lr is not None and config.step_size
        return Schedule(
            config.scheduler,
            config.lr * progress.lr_factor,
            self.steps_per_epoch,
            progress.planned_epochs,
            config.step_size,
            progress.raised_at_step,
            progress.raised_at_factor,
            self._count_plateaus(config.step_size) if config.scheduler == "plateau" else 0,
        )

    def _count_plateaus(self, patience: int) -> int:
        """Once per epoch, since the history may be long."""
        history = self.progress.history
        if history and history[-1] is not self._plateaus[0]:
            scores = (row.get("valid_loss", row["train_loss"]) for row in history)
            self._plateaus = history[-1], count_plateaus(scores, patience)
        return self._plateaus[1] if history else 0

    def plan_for(self, epochs: int) -> None:
        """Raising --epochs begins a new warm-up. Lowering it only brings the end nearer."""
        progress, schedule = self.progress, self.schedule
        if epochs > progress.planned_epochs:
            progress.raised_at_factor = schedule.rate(self.steps_taken) / schedule.peak
            progress.raised_at_step = self.steps_taken
        progress.planned_epochs = epochs

    def close_epoch(self, row: dict[str, Any]) -> None:
        progress = self.progress
        progress.history.append(row)
        score = progress.metrics_of(progress.epoch)["loss"]
        if score < progress.metrics_of(progress.best_epoch).get("loss", math.inf):
            progress.best_epoch = progress.epoch
            self.best_weights.copy_(self.optimizer.averaged_weights)
        fresh = Progress(0)
        progress.step, progress.seconds = fresh.step, fresh.seconds
        progress.sums, progress.counts = fresh.sums, fresh.counts

    def stock_checkpoint(self, *, best: bool) -> dict[str, Any]:
        """The averaged weights of the best epoch, or as they are now."""
        epoch = self.progress.best_epoch if best else self.progress.epoch
        metrics = self.progress.metrics_of(epoch)
        named = {theirs: metrics.get(ours, 0.0) for ours, theirs in STOCK_METRICS.items()}
        with self.flat.replaced_by(self.best_weights if best else self.optimizer.averaged_weights):
            return checkpoint_from_model(self.model, epoch - 1, named)

    def snapshot(self) -> dict[str, Any]:
        """Tensors go by parameter name, so that the flat buffer's layout is free to change."""
        progress = json.dumps(dataclasses.asdict(self.progress))
        return {"progress": progress, **self._pack(self._shared_tensors())}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.progress = Progress(**json.loads(snapshot["progress"]))
        self._unpack(snapshot, self._shared_tensors())

    def host_snapshot(self) -> dict[str, Any] | None:
        """What the slow-link options let differ from host to host."""
        own = self._host_tensors()
        return self._pack(own) if own else None

    def restore_host(self, snapshots: list[dict[str, Any]], host: int, hosts: int) -> None:
        """On another number of hosts, all take host 0's optimizer, and it takes all residuals."""
        if len(snapshots) == hosts:
            self._unpack(snapshots[host], self._host_tensors())
        elif host == 0 and len(self.wire_residual):
            for snapshot in snapshots:
                self.wire_residual += self.flat.joined(snapshot["tensors"]["wire_residual"])

    def _shared_tensors(self) -> StateTensors:
        outer = self.outer.tensors() if self.outer else {}
        return self.optimizer.tensors() | self._by_name(best_weights=self.best_weights, **outer)

    def _host_tensors(self) -> StateTensors:
        tensors = self._by_name(wire_residual=self.wire_residual)
        return tensors | self.optimizer.rule.tensors() if self.config.sync_every > 1 else tensors

    def _by_name(self, **flats: Tensor) -> StateTensors:
        return {kind: self.flat.by_name(flat) for kind, flat in flats.items() if len(flat)}

    def _pack(self, tensors: StateTensors) -> dict[str, Any]:
        return {
            "loss_scale": dataclasses.asdict(self.loss_scale),
            "updates": self.optimizer.updates,
            "tensors": {
                kind: {name: part.cpu() for name, part in parts.items()}
                for kind, parts in tensors.items()
            },
        }

    def _unpack(self, packed: dict[str, Any], tensors: StateTensors) -> None:
        self.loss_scale = LossScale(**packed["loss_scale"])
        self.optimizer.updates = packed["updates"]
        for kind, parts in tensors.items():
            for name, part in parts.items():
                part.copy_(packed["tensors"][kind][name])
