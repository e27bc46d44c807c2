"""The vendors' paths, against mocks of their runtimes. No card is involved."""

import importlib.machinery
import os
import sys
from unittest import mock

import pytest
import torch
from loguru import logger

from mpi_train.devices import accelerators, select
from mpi_train.devices.device import Device
from mpi_train.devices.environment import prepare_environment
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.errors import InputError


@pytest.fixture
def warnings():
    said = []
    sink = logger.add(said.append, level="WARNING", format="{message}")
    yield said
    logger.remove(sink)


def install(monkeypatch, kind, *modules):
    runtime = mock.MagicMock(**{"device_count.return_value": 2})
    for name in modules:
        module = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch, kind, runtime, raising=False)
    monkeypatch.setattr(accelerators, "torch", mock.MagicMock(wraps=torch, **{kind: runtime}))
    accelerators.torch.device = lambda *where: where
    accelerators.torch.float16 = torch.float16
    monkeypatch.setattr(os, "environ", {"HOME": "/nowhere"})
    return runtime


@pytest.fixture
def npu(monkeypatch):
    return install(monkeypatch, "npu", "torch_npu", "torch_npu.npu.utils", "torch_npu.profiler")


def test_a_rank_binds_its_npu_before_anything_initialises_one(npu):
    device = select.open_device("auto", local_rank=3)
    assert device.torch_device == ("npu", 1)
    calls = [call for call in npu.method_calls if call[0] not in ("is_available", "device_count")]
    assert calls == [mock.call.set_device(1), mock.call.set_compile_mode(jit_compile=False)]


def test_npu_variables_are_set_unless_the_user_set_them(npu):
    os.environ.update(TASK_QUEUE_ENABLE="1", PYTORCH_ALLOC_CONF="x")
    prepare_environment()
    assert (os.environ["TASK_QUEUE_ENABLE"], os.environ["CPU_AFFINITY_CONF"]) == ("1", "1")
    assert "PYTORCH_NPU_ALLOC_CONF" not in os.environ
    del os.environ["TASK_QUEUE_ENABLE"]
    prepare_environment()
    assert os.environ["TASK_QUEUE_ENABLE"] == "2"


def test_npu_precision(npu):
    device = select.open_device("npu")
    assert select.choose_precision(device, None, None) == Precision(torch.float16)
    sys.modules["torch_npu.npu.utils"].is_support_inf_nan.return_value = False
    assert select.choose_precision(device, None, None) == Precision(torch.bfloat16)
    npu.is_bf16_supported.return_value = False
    assert select.choose_precision(device, None, None) == FULL_PRECISION
    with pytest.raises(InputError, match="overflows"):
        select.choose_precision(device, True, "fp16")


def test_an_npu_is_traced_by_its_own_profiler(npu, tmp_path):
    tools = sys.modules["torch_npu.profiler"]
    assert select.open_device("npu").profiler(tmp_path, "rank0") is tools.profile.return_value
    tools.tensorboard_trace_handler.assert_called_once_with(str(tmp_path), worker_name="rank0")


def test_auto_refuses_a_host_whose_npu_software_is_broken(npu, monkeypatch):
    npu.is_available.side_effect = Exception("libhccl.so: cannot open shared object file")
    monkeypatch.setattr(accelerators.Ascend, "is_in_host", lambda: True)
    with pytest.raises(InputError, match=r"libhccl.*set_env\.sh"):
        select.open_device("auto")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU is not the fallback here")
def test_auto_warns_of_a_card_that_torch_cannot_use(monkeypatch, warnings):
    monkeypatch.setattr(accelerators.Cuda, "is_in_host", lambda: True)
    assert select.open_device("auto").kind == "cpu"
    assert "cuda card is left unused" in warnings[0]


def test_gaudi_takes_its_module_and_marks_steps_only_when_lazy(monkeypatch):
    core, internal = "habana_frameworks.torch.core", "habana_frameworks.torch.utils.internal"
    install(monkeypatch, "hpu", "habana_frameworks", core, internal)
    os.environ["HABANA_VISIBLE_MODULES"] = "4,6"
    device = select.open_device("hpu", local_rank=1)
    assert os.environ["HLS_MODULE_ID"] == "6"
    for is_lazy in (False, True):
        sys.modules[internal].is_lazy.return_value = is_lazy
        device.mark_step()
        assert sys.modules[core].mark_step.call_count == is_lazy


def test_a_cpu_without_16_bit_instructions_emulates_on_request_only(monkeypatch, warnings):
    monkeypatch.setattr("mpi_train.devices.device.cpu_features", lambda: {"avx2"})
    assert select.choose_precision(Device(), None, None) == FULL_PRECISION
    assert select.choose_precision(Device(), True, None) == Precision(torch.bfloat16, emulated=True)
    assert "gains no speed" in warnings[0]


@pytest.mark.parametrize(
    ("others", "variables", "threads"),
    [
        ([range(8)] * 2, {}, 2),
        ([range(8, 16)], {}, 8),
        ([range(8)], {"OMP_NUM_THREADS": "5"}, None),
    ],
)
def test_ranks_divide_the_cores_that_they_share(monkeypatch, others, variables, threads):
    chosen = []
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(select, "allowed_cores", lambda: frozenset(range(8)))
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    select.divide_cores([frozenset(cores) for cores in (range(8), *others)])
    assert chosen == ([threads] if threads else [])
