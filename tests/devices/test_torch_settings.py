"""A caller's settings of torch neither change a result nor are changed."""

import contextlib

import numpy as np
import pytest
import torch
from ase.build import bulk

from mpi_train import Calculator, InputError, train
from mpi_train.cli.settings import read_settings
from mpi_train.devices.select import open_device
from mpi_train.devices.torch_settings import standard_torch_settings
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.training.output import RunWriter
from tests import jobs
from tests.devices.runtimes import NpuMatmul, install_npu
from tests.structures import amplified_model, rattled


@pytest.fixture(autouse=True)
def put_back():
    yield
    torch.set_float32_matmul_precision("highest")


@contextlib.contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("fusion", [None, False], ids=["fused", "plain"])
@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.autocast("cpu"),
        torch.inference_mode,
        torch.no_grad,
        default_float64,
        lambda: torch.device("meta"),
    ],
    ids=["autocast", "inference mode", "no grad", "float64", "default device"],
)
def test_the_calculator_gives_the_same_under_any_setting(tmp_path, setting, fusion):
    path, atoms = tmp_path / "model.pth", rattled(bulk("Cu", cubic=True))
    torch.save(amplified_model(ModelShape(units=8, num_blocks=1)).as_checkpoint(), path)
    outside = Calculator(path, enable_op_fusion=fusion)
    expected = outside.get_forces(atoms)
    outside.reset()
    with setting():
        modes = torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()
        inside = Calculator(path, enable_op_fusion=fusion)
        assert np.array_equal(outside.get_forces(atoms), expected)
        assert np.array_equal(inside.get_forces(atoms), expected)
        assert modes == (torch.is_autocast_enabled("cpu"), torch.is_grad_enabled())


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_tf32_is_off_inside_and_back_after_an_error(precision):
    torch.set_float32_matmul_precision(precision)
    with pytest.raises(ZeroDivisionError), standard_torch_settings():
        assert not torch.backends.cuda.matmul.allow_tf32
        assert torch.get_float32_matmul_precision() == "highest"
        raise ZeroDivisionError
    assert torch.get_float32_matmul_precision() == precision


def test_tf32_by_the_newest_way_that_this_torch_has():
    matmul = torch.backends.cuda.matmul
    has_own = torch.__version__ >= "2.9"
    name, rounded, exact = (
        ("fp32_precision", "tf32", "ieee") if has_own else ("allow_tf32", True, False)
    )
    setattr(matmul, name, rounded)
    with standard_torch_settings():
        assert getattr(matmul, name) == exact
    assert getattr(matmul, name) == rounded


def test_hf32_is_off_inside_and_back_afterwards(monkeypatch):
    npu = install_npu(monkeypatch)
    npu.matmul = NpuMatmul(True, npu.CubeMathType.USE_FP16)
    with standard_torch_settings():
        assert npu.matmul == NpuMatmul(False, npu.CubeMathType.KEEP_DTYPE)
    assert npu.matmul == NpuMatmul(True, npu.CubeMathType.USE_FP16)


@pytest.mark.parametrize(
    "name",
    ["fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation"],
)
def test_16_bit_products_are_summed_in_fp32(name):
    matmul = torch.backends.cuda.matmul
    setattr(matmul, f"allow_{name}", True)
    with standard_torch_settings():
        assert not getattr(matmul, f"allow_{name}")
    assert getattr(matmul, f"allow_{name}")
    open_device("cpu")
    assert not getattr(matmul, f"allow_{name}")


def test_a_command_turns_tf32_off():
    torch.set_float32_matmul_precision("high")
    open_device("cpu")
    assert not torch.backends.cuda.matmul.allow_tf32


def test_the_python_interface_turns_tf32_off_for_its_calls_only(workspace, monkeypatch):
    seen, record, predict = [], RunWriter.record_epoch, Calculator._predict

    def noting(function):
        return lambda *given: seen.append(torch.get_float32_matmul_precision()) or function(*given)

    monkeypatch.setattr(RunWriter, "record_epoch", noting(record))
    monkeypatch.setattr(Calculator, "_predict", noting(predict))
    torch.set_float32_matmul_precision("high")
    config = read_settings("train", [*jobs.TINY, "--epochs", "1"])
    with torch.inference_mode(), torch.autocast("cpu"):
        result = train(config)
    Calculator(result.best_model).get_forces(bulk("Cu"))
    assert seen == ["highest"] * 2 and torch.get_float32_matmul_precision() == "high"


def test_an_older_torch_is_refused_and_a_vendors_build_of_the_oldest_is_not(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.7.1a0+git1234")
    open_device("cpu")
    monkeypatch.setattr(torch, "__version__", "2.6.0+cpu")
    with pytest.raises(InputError, match=r"2\.6\.0\+cpu is too old.*2\.7\.1"):
        open_device("cpu")
