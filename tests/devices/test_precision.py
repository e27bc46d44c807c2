"""What mixed precision does to the released weights, and the default that follows from it."""

import re

import numpy as np
import pytest
import torch
from ase.build import bulk

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.inference.evaluator import evaluator_on
from mpi_train.model.autograd import PlainPredictor
from mpi_train.model.files import read_model
from mpi_train.model.m3gnet.backends.portable import PortablePredictor
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.startup.device_checks import StepCheck
from mpi_train.startup.recipe import precision_trial
from mpi_train.startup.recipe.precision_trial import Deviation, deviation_of, precision_after_trial
from tests import jobs
from tests.devices.stand_in import stand_in_device
from tests.kernels.comparing import library_or_skip, results, worst_error
from tests.structures import amplified_model, assorted, frame_of, labelled_frames, rattled
from tools.cards.emulated import EmulatedCard

BF16, FP16 = (Precision(dtype, emulated=True) for dtype in (torch.bfloat16, torch.float16))


@pytest.fixture(scope="module")
def silicon():
    frames = [frame_of(rattled(bulk("Si", cubic=True), seed)) for seed in range(4)]
    return Subset.whole(dataset_from_frames(frames, ModelShape().cutoff))


def released_on(device, path):
    return evaluator_on(device, read_model(path), TrainConfig())


@pytest.mark.parametrize("make", [PlainPredictor, PortablePredictor])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_emulation_rounds_as_real_16_bit_products_do(make, dtype):
    model, frames = amplified_model(dtype=torch.float32), labelled_frames(assorted())
    model.scale.data /= 30  # keeps the gradient within fp16's range
    full, real, emulated = (
        results(make(model, precision), frames)
        for precision in (FULL_PRECISION, Precision(dtype), Precision(dtype, emulated=True))
    )
    distance = (emulated["forces"] - real["forces"]).abs().mean()
    assert distance < 0.3 * (full["forces"] - real["forces"]).abs().mean()
    assert worst_error(emulated, real) < worst_error(full, real)


def test_bf16_on_the_cpu_shifts_no_energy(released_model, silicon):
    library_or_skip()
    evaluator = released_on(Device(), released_model)
    found = deviation_of(BF16, evaluator, silicon, kernels="auto")
    assert found.energy == 0 and found.forces > 0
    assert precision_after_trial(BF16, evaluator, silicon, TrainConfig()) == BF16


def test_bf16_on_a_card_is_too_coarse_and_used_only_on_request(released_model, silicon):
    evaluator = released_on(EmulatedCard(), released_model)
    coarse, fine = (deviation_of(kind, evaluator, silicon, kernels="auto") for kind in (BF16, FP16))
    assert np.all(np.array(fine) < np.array(coarse) / 3)
    assert precision_after_trial(BF16, evaluator, silicon, TrainConfig()) == FULL_PRECISION
    for asked in (TrainConfig(use_amp=True), TrainConfig(amp_dtype="bf16")):
        assert precision_after_trial(BF16, evaluator, silicon, asked) == BF16


def test_an_overflow_is_not_close():
    assert not Deviation(np.nan, 0.0).is_within(precision_trial.TOLERANCE)


@pytest.mark.parametrize(("tolerance", "products"), [(1.0, "float16"), (0.0, "float32")])
def test_a_continued_run_makes_the_same_choice(cli, workspace, monkeypatch, tolerance, products):
    monkeypatch.setattr(precision_trial, "TOLERANCE", Deviation(tolerance, tolerance))
    arguments = [*jobs.TINY, "--epochs", 1]
    with stand_in_device():
        outputs = [cli(*arguments, "--max_time", "0.001s", status=75), cli(*arguments)]
        outputs.append(cli("check", *arguments))
    assert len({re.search("With the starting model, fp16 .*", text)[0] for text in outputs}) == 1
    assert all(f"; {products} products" in text for text in outputs[:2])


def test_a_card_that_fails_in_16_bits_trains_in_fp32(cli, workspace, monkeypatch):
    def lacking(self, product, *operands):
        if self.operand_dtype:
            raise RuntimeError("no such kernel")
        return product(*operands)

    monkeypatch.setattr(Precision, "multiply", lacking)
    with stand_in_device():
        output = cli(*jobs.TINY, "--epochs", 1)
    assert "fp16 fails (RuntimeError: no such kernel)" in output and "; float32 products" in output


@pytest.mark.parametrize("shape", [ModelShape(), ModelShape(units=256, num_blocks=4)])
def test_the_self_test_leaves_a_margin_for_the_released_shapes(shape):
    test = StepCheck(M3GNet(shape), EmulatedCard())
    for precision in (FULL_PRECISION, FP16, BF16):
        verdict = test.judge(precision, kernels="auto")
        assert verdict.error < verdict.tolerance / 10
