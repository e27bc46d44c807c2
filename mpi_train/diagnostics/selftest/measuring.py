"""One path's results and times. The CPU's results for comparison come the same way."""

import dataclasses
import importlib.metadata
import itertools
import os
import time
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from mpi_train.calculator import Calculator
from mpi_train.config.selftest import PATHS, SelftestConfig
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.data.synthetic import typical_frames
from mpi_train.devices.agreement import relative_error
from mpi_train.devices.capture import Work
from mpi_train.devices.child_process import Findings
from mpi_train.devices.device import Device
from mpi_train.devices.select import choose_precision, open_device
from mpi_train.diagnostics.models import new_model
from mpi_train.diagnostics.scenarios import Scenario, scenario_from
from mpi_train.diagnostics.stock import StockRunner, stock_calculator
from mpi_train.inference.evaluator import evaluator_on, on_host
from mpi_train.launcher import start_mpi
from mpi_train.loss import WEIGHTED_HUBER
from mpi_train.model.potential import Potential
from mpi_train.records import Floats
from mpi_train.startup.recipe.trial_step import SETTLED_UPDATES, trial_step
from mpi_train.step.build import StepOptions
from mpi_train.step.gradient import LocalGradient
from mpi_train.step.synchronous import Requests, Stepper
from mpi_train.tensors import Batch, Graphs, Targets

PACKAGES = ("torch", "torch_npu", "triton", "triton-ascend", "mattersim", "numpy", "mpi4py")
VARIABLES = ("TASK_QUEUE_ENABLE", "PYTORCH_NPU_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
# The loss is quadratic throughout: in its linear part, a rounding error can flip a term's sign.
TRAINING = TrainConfig(scheduler="step", huber_delta=1024.0, stress_loss_ratio=1e-3)
BATCH_SIZES = {"cells": 8, "water": 4}
TRAINING_STEPS = 8
TRAINING_LR, TIMING_LR = 1e-3, 1e-6  # with the latter, many steps cannot diverge
WARM_UP = 3  # calls, of which the last is the first to be captured
# SOAP searches for its axes once in so many steps.
TIMED_STEPS, TIMED_SECONDS = 32, 2.5
DISPLACEMENT = 0.01  # Å, per step of dynamics


def reference(settings: dict[str, Any], file: str) -> Findings:
    """Says what the device is, and writes the CPU's results to `file`. For a child process."""
    config = SelftestConfig(**settings)
    device = open_device(config.device)
    software = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    if toolkit := os.environ.get("ASCEND_HOME_PATH"):
        software["CANN"] = os.path.realpath(toolkit)
    for name in PACKAGES:
        for package in importlib.metadata.distributions(name=name):
            software.setdefault(name, package.version)
    yield from {"device": device.describe(), "kind": device.kind, "software": software}.items()
    found = Measurement(config, "plain", Device()).results()
    arrays: dict[str, Any] = {key: own for key, own in found if isinstance(own, np.ndarray)}
    if not arrays["learned"] > 0:
        raise ArithmeticError("training on the CPU does not lower the loss")
    np.savez(file, **arrays)


def one_path(settings: dict[str, Any], file: str, path: str) -> Findings:
    """A path's errors against the results in `file`, and its times. For a child process."""
    start_mpi()  # as in a job, where its library is loaded beside the vendor's
    config = SelftestConfig(**settings)
    measurement = Measurement(config, path, open_device(config.device))
    expected = dict(np.load(file)) if Path(file).exists() else {}
    for key, value in itertools.chain(measurement.results(), measurement.times()):
        if key in expected:
            yield key, relative_error(value, expected[key])
        elif not isinstance(value, np.ndarray):
            yield key, value
    yield "can_capture", measurement.device.can_capture  # false once any graph has failed


@dataclasses.dataclass(frozen=True)
class Measurement:
    config: SelftestConfig
    path: str
    device: Device

    def results(self) -> Findings:
        """Arrays, and facts about how they were computed."""
        if self.path != "stock":
            yield from self._training()
        if self.path != "torch.compile":
            atoms = self._water(24)
            moved = [self._move(atoms, number) for number in range(WARM_UP + 1)]
            yield "forces", moved[-1]

    def times(self) -> Findings:
        """Seconds per step."""
        atoms_each = self.config.water_atoms or (192 if self.device.is_accelerator else 24)
        yield "cells", self._time_training(_two_batches("cells"))
        yield "water", self._time_training(_two_batches("water", atoms_each))
        if self.path != "torch.compile":
            atoms, numbers = self._water(atoms_each), itertools.count()
            yield "dynamics", self._time(lambda: self._move(atoms, next(numbers)), WARM_UP)

    def _model(self) -> Potential:
        sample = [frame for kind in BATCH_SIZES for frame in typical_frames(kind, 2)]
        return new_model(self.config.units, self.config.num_blocks, sample)

    def _stepper(self, scenario: Scenario, lr: float) -> Stepper:
        size, flags = len(scenario.batches[0]), PATHS[self.path].flags
        config = dataclasses.replace(TRAINING, batch_size=size, lr=lr, **flags)
        evaluator = evaluator_on(self.device, self._model(), config)
        precision = choose_precision(self.device, config.wants_amp, None)
        options = StepOptions(precision, config.backend)
        stepper = trial_step(evaluator, Subset.whole(scenario.dataset), config, options)
        if self.path == "torch.compile":
            return dataclasses.replace(stepper, local=CompiledGradient(*stepper.local))
        return stepper

    def _training(self) -> Findings:
        scenario = _two_batches("cells")
        stepper, (first, second) = self._stepper(scenario, TRAINING_LR), scenario.batches
        state, plans = stepper.state, stepper.planner.plans([first, second])
        shares = [plan.shard for plan in plans]

        def loss_now() -> float:
            """Of the second batch. It leaves the gradient."""
            while not (found := stepper.local.compute(shares[1], scale())).is_finite:
                if not (stepper.scales_loss and state.loss_scale.back_off()):
                    raise ArithmeticError("the loss or its gradient is not finite")
            return float(shares[1].coefficient @ found.sums[WEIGHTED_HUBER])

        def scale() -> float:
            return state.loss_scale.value if stepper.scales_loss else 1.0

        yield "kernels", stepper.local.predictor.backend
        yield "precision", stepper.local.predictor.precision.name  # type: ignore[attr-defined]
        loss_now()  # finds the loss scale
        for _ in range(WARM_UP - 1):
            stepper.local.compute(shares[0], scale())
        before = loss_now()
        yield "gradient", on_host(state.flat.gradient) / scale()
        list(stepper.take([first, second] * (TRAINING_STEPS // 2), Requests))
        yield "learned", np.array([before - loss_now()])
        yield "launches", stepper.local.micro_batches.capture.launches

    def _time_training(self, scenario: Scenario) -> float:
        if self.path == "stock":
            stock = StockRunner(scenario, self._model(), self.device)
            # Several at a call, since an epoch has a cost of its own.
            epoch = [0, 1] * 4 if self.device.is_accelerator else [0]
            return self._time(lambda: stock.train(epoch), 1) / len(epoch)
        stepper = self._stepper(scenario, TIMING_LR)
        stepper.state.optimizer.updates = SETTLED_UPDATES
        steps = stepper.take(scenario.batches * (2 * TIMED_STEPS), Requests)
        # Two searches for the axes must pass before every kind of update is captured.
        warm_up = 2 * TIMED_STEPS if stepper.local.micro_batches.capture.is_on else 1
        return self._time(lambda: next(steps), warm_up)

    def _time(self, step: Callable[[], object], warm_up: int) -> float:
        for _ in range(warm_up):
            step()
        self.device.synchronize()
        start, count = time.perf_counter(), 0
        while count < TIMED_STEPS and (not count or time.perf_counter() - start < TIMED_SECONDS):
            step()
            count += 1
        self.device.synchronize()
        return (time.perf_counter() - start) / count

    def _water(self, count: int) -> Atoms:
        (frame,), model = typical_frames("water", 1, count), self._model()
        atoms = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc)
        if self.path == "stock":
            atoms.calc = stock_calculator(model, self.device)
        else:
            options = TrainConfig(**PATHS[self.path].flags)
            atoms.calc = Calculator.for_models([model], self.device, options)
        return atoms

    @staticmethod
    def _move(atoms: Atoms, number: int) -> Floats:
        atoms.rattle(DISPLACEMENT, seed=number)
        return np.asarray(atoms.get_forces(), np.float64)


class CompiledGradient(LocalGradient):
    """The plain model under torch.compile, as a yardstick. Each shape is compiled for itself.

    That is the compiler's best case. It refuses a second derivative, so the pass is traced first.
    """

    @cached_property
    def _compiled(self) -> dict[Hashable, Callable[..., Sequence[Tensor]]]:
        return {}

    def one_pass(self, on_final_buckets: Callable[[int], None] | None) -> Work:
        return Work(None, self._add_gradient)

    def _add_gradient(self, batch: Batch) -> Sequence[Tensor]:
        model = self.predictor.model  # type: ignore[attr-defined]
        trained = [part for part in model.parameters() if part.requires_grad]
        fields = [*batch.graphs, *batch.targets]

        def gradient(parameters: list[Tensor], fields: list[Tensor]) -> Sequence[Tensor]:
            graphs, count = Graphs(*fields[: len(batch.graphs)]), len(batch.graphs)
            loss, sums = self.loss(self.predictor(graphs, train=True), Targets(*fields[count:]))
            parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
            return sums, torch.cat([part.flatten() for part in parts])

        if (shapes := tuple(field.shape for field in fields)) not in self._compiled:
            traced = make_fx(gradient)(trained, fields)
            self._compiled[shapes] = torch.compile(traced, dynamic=False)
        with torch.no_grad():
            sums, found = self._compiled[shapes](trained, fields)
        self.flat.gradient.add_(found)
        return [sums]


def _two_batches(kind: str, water_atoms: int = 24) -> Scenario:
    """The same structures with other labels, so that one graph or compilation serves both."""
    frames, random = typical_frames(kind, BATCH_SIZES[kind], water_atoms), np.random.default_rng(1)
    again = [
        dataclasses.replace(own, forces=random.normal(size=own.positions.shape)) for own in frames
    ]
    return scenario_from(kind, frames + again, len(frames))
