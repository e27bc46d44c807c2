"""A training step and an optimizer on the device, held against the CPU's in float64."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.data.synthetic import awkward_frames
from mpi_train.devices.agreement import Verdict, against_cpu
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.errors import RunError
from mpi_train.inference.evaluator import Evaluator, on_host
from mpi_train.inference.micro_batches import MicroBatches
from mpi_train.model.potential import Potential, Role
from mpi_train.optim.flat import FlatParameters
from mpi_train.optim.optimizer import RULES, Optimizer
from mpi_train.records import Floats
from mpi_train.startup.recipe.trial_step import trial_step
from mpi_train.step.build import StepOptions

# Of the relative error. Rounding gives a tenth of these or less, and a lost term about 1.
STEP_TOLERANCES = {None: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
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
# Square, because the spare axes of an oblong matrix are arbitrary at first.
RULE_SHAPES = {"first_weight": (3, 8, 8), "bias": (8,), "second_weight": (4, 4)}
UPDATES = 7  # with and without a search for SOAP's axes
RULE_TOLERANCE = 0.05


class StepCheck:
    """One training step of a new model of the same kind and shape as `like`."""

    def __init__(self, like: Potential, device: Device) -> None:
        self.device = device
        self._data = Subset.whole(dataset_from_frames(awkward_frames(), like.shape.cutoff))
        self._model = like.with_new_weights(self._data, seed=0)
        self._expected = self._step(cpu := Device(), torch.float64, FULL_PRECISION, "plain")
        cpu.stop_workers()

    def judge(self, precision: Precision, kernels: str) -> Verdict:
        """Compares the step's error sums, its gradient and its update."""
        step = partial(self._step, self.device, torch.float32, precision, kernels)
        return against_cpu(
            self.device, step, self._expected, STEP_TOLERANCES[precision.operand_dtype]
        )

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
        raise _refusal("A test step", self.device, verdict, next(passing, "--device cpu"))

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
        predictor, data = model.predictor(device, kernels=kernels), self._data
        evaluator = Evaluator(model, predictor, MicroBatches(device, 10**6))
        step = trial_step(evaluator, data, SMOOTH_STEP, StepOptions(precision, kernels))
        state, flat = step.state, step.state.flat
        scale = FP16_LOSS_SCALE if step.scales_loss else 1.0
        sums = step.local.compute(next(step.planner.plans([data.rows])).shard, scale).sums
        gradient = on_host(flat.gradient) / scale
        # The update gets a given gradient, since Adam magnifies the rounding of small components.
        flat.gradient.copy_(torch.linspace(-1, 2, len(gradient), dtype=torch.float64).to(dtype))
        before = on_host(flat.weights)
        state.optimizer.update(state.settings.lr)
        return [sums, gradient, on_host(flat.weights) - before]


class LooseParameters(nn.ParameterDict):
    """Something to optimize that is no model."""

    def roles(self) -> dict[str, Role]:
        return {name: Role(is_matrix=values.ndim > 1) for name, values in self.items()}


def require_working_rule(rule: str, device: Device) -> float:
    """Refuses an optimizer whose updates differ from the CPU's. Returns the relative error."""
    expected = [_change(rule, Device(), torch.float64)]
    verdict = against_cpu(
        device, lambda: [_change(rule, device, torch.float32)], expected, RULE_TOLERANCE
    )
    if not verdict.passed:
        raise _refusal(f"A test of {rule}'s updates", device, verdict, "--optimizer adamw")
    return verdict.error


def require_working_device(
    model: Potential, device: Device, precision: Precision, kernels: str, rule: str
) -> None:
    """Refuses a card whose steps differ from the CPU's."""
    if device.is_accelerator:
        StepCheck(model, device).require(precision, kernels)
        if rule in RULES:
            require_working_rule(rule, device)


def _change(rule: str, device: Device, dtype: torch.dtype) -> Tensor:
    layers = LooseParameters({name: torch.zeros(shape) for name, shape in RULE_SHAPES.items()})
    flat = FlatParameters(layers.to(dtype).to(device.torch_device))
    optimizer = Optimizer(flat, max_gradient_norm=1.0, ema_decay=0.99, rule=rule)
    generator = torch.Generator().manual_seed(0)
    for _ in range(UPDATES):
        flat.gradient.copy_(torch.randn(len(flat.gradient), generator=generator))
        optimizer.update(lr=0.1)
        device.mark_step()
    return flat.weights


def _refusal(test: str, device: Device, verdict: Verdict, way_out: str) -> RunError:
    return RunError(
        f"{test} on the {device.kind} does not agree with the CPU's: {verdict}. Pass {way_out}, "
        "and please report this with the output of `python -m mpi_train check`."
    )
