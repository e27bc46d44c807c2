"""A training step on the device, held against the plain one on the CPU in float64."""

import copy
import math
from typing import NamedTuple, cast

import numpy as np
import torch

from mpi_train.config.resolved import resolve
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.devices.device import Device
from mpi_train.devices.failures import DeviceLost, using
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.errors import RunError
from mpi_train.inference.evaluator import Evaluator, on_host
from mpi_train.inference.micro_batches import MicroBatches
from mpi_train.model.potential import Potential
from mpi_train.parallel.world import LoneWorld
from mpi_train.records import Floats, Frame, Origin
from mpi_train.startup.recipe.choice import choose_recipe
from mpi_train.step.build import StepOptions, build_step
from mpi_train.step.state import TrainingState
from mpi_train.step.synchronous import Stepper
from mpi_train.step.timer import StepTimer

# Of the relative error. Rounding gives a tenth of these or less, and a lost term about 1.
TOLERANCES = {None: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
FP16_LOSS_SCALE = 16.0
# The loss is quadratic throughout: in its linear part, a rounding error can flip a term's sign.
SMOOTH_STEP = TrainConfig(
    optimizer="adam",
    lr=0.5,
    max_gradient_norm=0,
    huber_delta=1024.0,
    force_error="vector",
    stress_loss_ratio=1e-3,
)


class Verdict(NamedTuple):
    error: float  # relative, the worst of the error sums, the gradient and the update
    tolerance: float
    exception: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAILED'} ({self.exception or f'{self.error:.0e}'})"


class SelfTest:
    def __init__(self, like: Potential, device: Device) -> None:
        self.device = device
        self._data = Subset.whole(dataset_from_frames(_frames(), like.shape.cutoff))
        self._model = like.with_new_weights(self._data, seed=0)
        self._expected = self._step(cpu := Device(), torch.float64, FULL_PRECISION, "plain")
        cpu.stop_workers()

    def judge(self, precision: Precision, kernels: str) -> Verdict:
        tolerance = TOLERANCES[precision.operand_dtype]
        try:
            with using(self.device):
                found = self._step(self.device, torch.float32, precision, kernels)
        except DeviceLost:
            raise
        except Exception as error:  # such as an operator that the device lacks
            return Verdict(math.inf, tolerance, f"{type(error).__name__}: {error}".splitlines()[0])
        errors = [
            np.linalg.norm(values - expected) / np.linalg.norm(expected)
            for values, expected in zip(found, self._expected, strict=True)
        ]
        return Verdict(float(np.max(errors)), tolerance)

    def backend(self, precision: Precision, kernels: str) -> str:
        """The one that `kernels` leads to. A named one that cannot run is refused."""
        model = copy.deepcopy(self._model).to(torch.float32).to(self.device.torch_device)
        return model.predictor(self.device, precision, kernels).backend

    def require(self, precision: Precision, kernels: str) -> None:
        """Raises an error that names the flags which avoid the path that fails."""
        verdict = self._judge_run(precision, kernels)
        if verdict.passed:
            return
        ways = {
            "--kernels portable": (precision, "portable"),
            "--no-enable_op_fusion": (precision, "plain"),
            "--no-use_amp": (FULL_PRECISION, kernels),
            "--no-use_amp --no-enable_op_fusion": (FULL_PRECISION, "plain"),
        }
        passing = (flags for flags, path in ways.items() if self._judge_run(*path).passed)
        raise RunError(
            f"A test step on the {self.device.kind} does not agree with the CPU's: {verdict}. "
            f"Pass {next(passing, '--device cpu')}, and please report this with the output of "
            "`python -m mpi_train check`."
        )

    def _judge_run(self, precision: Precision, kernels: str) -> Verdict:
        """A run in mixed precision uses fp32 too, whose faults the wider tolerance would hide."""
        verdict = self.judge(FULL_PRECISION, kernels)
        if verdict.passed and precision != FULL_PRECISION:
            return self.judge(precision, kernels)
        return verdict

    def _step(
        self, device: Device, dtype: torch.dtype, precision: Precision, kernels: str
    ) -> list[Floats]:
        model = copy.deepcopy(self._model).to(dtype).to(device.torch_device)
        data, options = self._data, StepOptions(precision, kernels)
        settings = resolve(SMOOTH_STEP, choose_recipe(SMOOTH_STEP, data), len(data.rows))
        state = TrainingState(model, settings, data, whitening={})
        predictor = model.predictor(device, kernels=kernels)
        evaluator, flat = Evaluator(model, predictor, MicroBatches(device, 10**6)), state.flat
        scale = FP16_LOSS_SCALE if precision.operand_dtype == torch.float16 else 1.0
        step = cast(
            Stepper, build_step(LoneWorld(), state, data, evaluator, StepTimer(device), options)
        )
        sums = step.local.compute(next(step.planner.plans([data.rows])).shard, scale).sums
        gradient = on_host(flat.gradient) / scale
        # The update gets a given gradient, since Adam magnifies the rounding of small components.
        flat.gradient.copy_(torch.linspace(-1, 2, len(gradient), dtype=torch.float64).to(dtype))
        before = on_host(flat.weights)
        state.optimizer.update(settings.lr)
        return [sums, gradient, on_host(flat.weights) - before]


def _frames() -> list[Frame]:
    """A skewed cell, a molecule and a lone atom, with random labels."""
    random = np.random.RandomState(0)
    cell = 4.2 * np.eye(3) + random.uniform(-0.3, 0.3, (3, 3))
    sites = np.array([[0, 0, 0], [0.5, 0.5, 0], [0.5, 0, 0.5], [0, 0.5, 0.5]])
    frames = []
    for index, (count, is_periodic) in enumerate(((4, True), (3, False), (1, False))):
        # Much shorter bonds saturate the new model, and bf16's rounding then nears its tolerance.
        positions = sites[:count] @ cell * (1 if is_periodic else 0.7)
        frame = Frame(
            numbers=np.ones(count, np.uint8),
            positions=positions + random.normal(0, 0.15, (count, 3)),
            cell=cell * is_periodic,
            pbc=np.full(3, is_periodic),
            origin=Origin("the self-test", index),
            energy=random.normal(),
            forces=random.normal(size=(count, 3)),
            stress=0.01 * np.eye(3) if is_periodic else None,
        )
        frames.append(frame)
    return frames
