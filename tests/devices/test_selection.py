"""The vendors' paths, against stand-ins for their runtimes. No card is involved."""

import os
import sys
from functools import partial

import numpy as np
import pytest
import torch

import mpi_train
from mpi_train.devices import accelerators, select
from mpi_train.devices.device import Device
from mpi_train.devices.environment import prepare_environment
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.errors import InputError
from tests.conftest import require
from tests.devices.runtimes import install_hpu, install_npu


@pytest.fixture
def warnings(logged_warnings):
    return logged_warnings


@pytest.fixture
def npu(monkeypatch):
    return install_npu(monkeypatch)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A torch_npu that gets as far as CANN's libraries, and like the real one, only once."""
    (tmp_path / "torch_npu.py").write_text(
        "import os\n"
        "os.environ['IMPORTS'] = os.environ.get('IMPORTS', '') + '+'\n"
        "raise ImportError('libhccl.so' if os.environ['IMPORTS'] == '+' else 'registered twice')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(accelerators, "_import_errors", {})


def test_a_rank_binds_its_npu_before_anything_initialises_one(npu):
    device = select.open_device("auto", local_rank=3)
    assert (device.describe(), device.free_memory()) == ("npu:1, Ascend910B3", 1 << 30)
    assert device.torch_device == ("npu", 1) and npu.opened == [1]
    assert not npu.compiles and not npu.config.allow_internal_format


def test_two_npus_without_a_uuid_are_not_taken_for_one(npu):
    first, second, again = (select.open_device("npu", rank).card_identity() for rank in range(3))
    assert first == again != second


def test_a_card_that_is_named_is_taken_or_refused(npu):
    assert select.open_device("npu", card=1).torch_device == ("npu", 1)
    for kind in ("npu", "auto"):
        with pytest.raises(InputError, match=r"no npu:2\. The last visible card is npu:1"):
            select.open_device(kind, card=2)
    with pytest.raises(InputError, match="no cpu:1"):
        select.open_device("cpu", card=1)


@pytest.mark.parametrize("chip", ["910B1", "910B2C", "910B4-1", "910_9391", "910_9362", "950DT"])
def test_ascend_chips_with_fp32_products_are_taken(npu, chip):
    npu.chip = f"Ascend{chip}"
    assert select.open_device("auto").kind == "npu"


@pytest.mark.parametrize("chip", ["910A", "910B", "910ProB", "910PremiumA", "310P3", "310B4"])
def test_other_ascend_chips_are_refused_by_name(npu, chip):
    npu.chip = f"Ascend{chip}"
    for kind in ("auto", "npu"):
        with pytest.raises(InputError, match=rf"npu:0, Ascend{chip}\. .* true fp32"):
            select.open_device(kind)


def test_ascends_tuning_variables_stay_at_the_vendors_defaults(npu):
    before = dict(os.environ)
    prepare_environment()
    assert os.environ == before | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


def test_npu_precision(npu):
    device = select.open_device("npu")
    assert select.choose_precision(device, None, None) == Precision(torch.float16)
    npu.has_inf_nan = False
    assert select.choose_precision(device, None, None) == Precision(torch.bfloat16)
    with pytest.raises(InputError, match="overflows"):
        select.choose_precision(device, True, "fp16")


def test_an_npu_is_traced_by_its_own_profiler(npu, tmp_path):
    profiler = select.open_device("npu").profiler(tmp_path, "rank0")
    assert profiler.on_trace_ready == (str(tmp_path), "rank0")
    assert [activity.name for activity in profiler.activities] == ["CPU", "NPU"]
    assert profiler.experimental_config.profiler_level == "Level1"


@pytest.mark.parametrize("name", ["Calculator", "train"])
def test_the_python_interface_imports_the_plugin_before_any_work_on_the_cpu(plugin, name, tmp_path):
    entry = getattr(mpi_train, name)
    if name == "train":
        config = mpi_train.TrainConfig(
            train_data_path="absent.xyz",
            device="cpu",
            from_scratch=True,
            save_path=str(tmp_path / "run"),
        )
        with pytest.raises(InputError, match=r"absent\.xyz"):
            entry(config)
    assert os.environ["IMPORTS"] == "+"


def test_auto_refuses_a_host_whose_npu_software_is_broken_with_the_first_error(plugin, monkeypatch):
    accelerators.load_plugins()
    monkeypatch.setattr(accelerators.Ascend, "is_in_host", lambda: True)
    with pytest.raises(InputError, match=r"libhccl.*set_env\.sh"):
        select.open_device("auto")


def test_a_cuda_card_that_is_too_old_for_this_torch_is_refused(monkeypatch):
    answers = {
        "is_available": True,
        "device_count": 1,
        "set_device": None,
        "get_device_name": "Tesla V100",
        "get_device_capability": (7, 0),
        "get_arch_list": ["sm_75", "sm_90", "sm_120", "compute_120"],
    }
    for name in answers:
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: answers[name])
    with pytest.raises(InputError, match=r"V100.*cu126"):
        select.open_device("auto")
    answers["get_device_capability"] = (8, 6)
    assert select.open_device("auto").kind == "cuda"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU is not the fallback here")
def test_auto_warns_of_a_card_that_torch_cannot_use(monkeypatch, warnings):
    monkeypatch.setattr(accelerators.Cuda, "is_in_host", lambda: True)
    assert select.open_device("auto").kind == "cpu"
    assert "cuda card is left unused" in warnings[0]


def test_gaudi_takes_its_module_and_marks_steps_only_when_lazy(monkeypatch):
    hpu = install_hpu(monkeypatch)
    os.environ["HABANA_VISIBLE_MODULES"] = "4,6"
    device = select.open_device("hpu", local_rank=1)
    assert os.environ["HLS_MODULE_ID"] == "6"
    for is_lazy in (False, True):
        hpu.is_lazy_mode = is_lazy
        device.mark_step()
        assert hpu.marked_steps == is_lazy


def test_a_named_gaudi_is_that_module_or_none(monkeypatch):
    install_hpu(monkeypatch)
    select.open_device("hpu", card=1)
    assert os.environ["HLS_MODULE_ID"] == "1"
    with pytest.raises(InputError, match="bound to module 1"):
        select.open_device("hpu", card=0)


def test_gaudi_pins_memory_without_the_deprecated_argument(monkeypatch):
    install_hpu(monkeypatch)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: "pinned")
    assert select.open_device("hpu").host_tensor(np.zeros(1)) == "pinned"


def test_a_cpu_without_16_bit_instructions_emulates_on_request_only(monkeypatch, warnings):
    monkeypatch.setattr("mpi_train.devices.device.cpu_features", lambda: {"avx2"})
    assert select.choose_precision(Device(), None, None) == FULL_PRECISION
    assert select.choose_precision(Device(), True, None) == Precision(torch.bfloat16, emulated=True)
    assert "gains no speed" in warnings[0]


def test_ranks_divide_the_cores_that_they_share(monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    own = select.allowed_cores()
    require(len(own) > 1, "there is only one core")

    def threads_beside(*others):
        select.divide_cores([own, *others])
        return torch.get_num_threads()

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads_beside(*[own] * len(own)) == 1  # more ranks than cores
    assert threads_beside(frozenset([max(own) + 1])) == len(own)
    assert 2 * threads_beside(own) in (len(own), len(own) - 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    torch.set_num_threads(3)  # as torch does at its start
    assert threads_beside(own) == 3
