"""`--kernels`: what `auto` takes, how it steps down, and how a named backend is refused."""

import sys

import pytest
import torch
from ase.build import bulk
from numpy.testing import assert_allclose

from mpi_train import Calculator, InputError
from mpi_train.devices.child_process import Outcome, run_child
from mpi_train.devices.device import Device
from mpi_train.devices.failures import first_line_of
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.kernels.pointwise import Silu
from mpi_train.kernels.triton import launch
from mpi_train.kernels.triton.steps import Hidden
from mpi_train.model.m3gnet.backends import choice, separate_trial
from mpi_train.model.m3gnet.backends.check import fault_of
from mpi_train.model.m3gnet.backends.choice import make_predictor
from mpi_train.model.m3gnet.shape import ModelShape
from tests import jobs
from tests.kernels.comparing import forget_checks, library_or_skip, require_triton
from tests.structures import amplified_model, rattled

SHAPE = ModelShape(units=8, num_blocks=1)


class CardInName(Device):
    kind = "cuda"


@pytest.fixture
def warnings(logged_warnings):
    forget_checks()
    yield logged_warnings
    forget_checks()


@pytest.fixture
def card(monkeypatch, tmp_path):
    """The interpreter does the work of its Triton, and no second process can open it."""
    require_triton()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(choice, "is_interpreted", lambda: False)
    monkeypatch.setattr(separate_trial, "run_child", lambda *_: Outcome({}, "the card is busy"))
    return CardInName()


def in_separate_trial(monkeypatch, folder, ending):
    """Its child opens the card, and goes on with this statement."""
    (folder / "trial.py").write_text(
        f"import os, time\ndef run(*_):\n    yield 'is_open', True\n    {ending}\n"
    )
    monkeypatch.chdir(folder)
    monkeypatch.setattr(separate_trial, "run_child", run_child)
    monkeypatch.setattr(separate_trial, "CHILD", "trial:run")


def chosen(device, *arguments, dtype=torch.float32, **keywords):
    return make_predictor(amplified_model(SHAPE, dtype), device, *arguments, **keywords).backend


def test_a_card_gets_triton_in_float32_only(card, warnings):
    assert chosen(card) == "triton"
    assert chosen(card, dtype=torch.float64) == chosen(card, kernels="portable") == "portable"
    assert not warnings


def test_without_triton_a_card_steps_down_with_one_line(warnings, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    card, mixed = CardInName(), Precision(torch.float16, emulated=True)
    assert chosen(card) == chosen(card) == chosen(card, mixed) == "portable"
    (warning,) = warnings
    assert "need the package triton" in warning and "portable" in warning
    with pytest.raises(InputError, match="triton kernels cannot run on the cuda: they need"):
        chosen(card, kernels="triton")


def test_wrong_gradients_are_found_in_each_backend_in_turn(card, warnings, monkeypatch):
    monkeypatch.setattr(Hidden, "reverse", lambda step, output: step._backward(output=output))
    assert chosen(card) == "portable"
    monkeypatch.setattr(Silu, "_curvature", lambda step, given, found: torch.zeros_like(given))
    monkeypatch.setattr(choice, "is_interpreted", lambda: True)
    assert chosen(CardInName()) == "plain"
    assert "triton kernels are off: results differ" in warnings[0]
    assert "portable kernels are off: results differ" in warnings[-1]
    with pytest.raises(InputError, match="results differ"):
        chosen(card, kernels="triton")


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ("os.kill(os.getpid(), 9)", "crashed with status -9"),
        ("time.sleep(60)", "stopped after"),
        ("yield 'fault', 'an illegal memory access'", "illegal memory access"),
        ("raise RuntimeError('the card is lost')", "RuntimeError: the card is lost"),
    ],
)
def test_kernels_that_ruin_their_trial_never_run_in_this_process(
    card, warnings, monkeypatch, tmp_path, ending, reason
):
    in_separate_trial(monkeypatch, tmp_path, ending)
    if "sleep" in ending:
        monkeypatch.setattr(separate_trial, "TIME_LIMIT", 3)
    monkeypatch.setattr(Hidden, "forward", lambda *_: pytest.fail("a kernel ran"))
    assert chosen(card) == "portable"
    (warning,) = warnings
    assert reason in warning


def test_a_separate_trial_that_passes_is_remembered(monkeypatch, tmp_path):
    require_triton()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert separate_trial.fault_in_separate_trial(Device(), FULL_PRECISION, 32) is None
    in_separate_trial(monkeypatch, tmp_path, "os._exit(0)")
    assert separate_trial.fault_in_separate_trial(Device(), FULL_PRECISION, 32) is None
    assert "crashed" in separate_trial.fault_in_separate_trial(Device(), FULL_PRECISION, 64)


@pytest.fixture
def second_turns(monkeypatch):
    """By a kernel's variant, whether its loop would have made one on an A100. Nothing is run."""
    turns, a100 = {}, launch.Tiling(launch.CUDA_TILE, 108 * launch.CUDA_PROGRAMS_PER_CORE)

    class Kernel:
        def __init__(self, name):
            self.name, self.arg_names = name, []

        def __getitem__(self, grid):
            def run(rows, ROWS, **arguments):
                variant = (self.name, arguments.get("GATED"), *arguments)
                turns[variant] = turns.get(variant) or rows > grid[0] * ROWS

            return run

    monkeypatch.setattr(launch, "find_kernel", Kernel)
    monkeypatch.setattr(launch, "is_interpreted", lambda: False)
    monkeypatch.setattr(launch, "_tiling", lambda _: a100)
    return turns


def test_the_trial_takes_the_loop_of_every_kernel_through_a_second_turn(
    card, second_turns, monkeypatch
):
    def passing(*arguments, **keywords):
        assert "results differ" in fault_of(*arguments, **keywords)  # since nothing is run

    monkeypatch.setattr(separate_trial, "fault_of", passing)
    separate_trial.fault_in_separate_trial(card, FULL_PRECISION, 32)
    assert len(second_turns) > 30 and all(second_turns.values())


def test_a_kernel_that_goes_wrong_only_in_a_later_turn_is_found(card, warnings, monkeypatch):
    run = launch._run_tiled

    def forgetting_the_last_turn(kernel, parts, arguments, tiling):
        if kernel == "update.update_forward" and arguments["rows"] > 2 * launch.CUDA_TILE:
            arguments["rows"] -= 16
        run(kernel, parts, arguments, tiling)

    monkeypatch.setattr(launch, "_run_tiled", forgetting_the_last_turn)
    assert chosen(card) == "portable" and "results differ" in warnings[0]


def test_the_tiles_that_fitted_in_the_trial_serve_later_starts(card, monkeypatch):
    import triton

    refused = []

    def compiling(kernel, parts, arguments, tiling):
        if tiling.elements > 512:
            refused.append(tiling.elements)
            raise triton.TritonError("ub overflow")

    def one_launch(*_, **__):
        launch._run_largest_that_fits("variant", "kernel", 1, {}, launch.Tiling(2048, 48))

    monkeypatch.setattr(launch, "_run_tiled", compiling)
    monkeypatch.setattr(separate_trial, "fault_of", one_launch)
    for _ in range(2):
        monkeypatch.setattr(launch, "fitted_tiles", {})  # as in a new process
        assert separate_trial.fault_in_separate_trial(card, FULL_PRECISION, 32) is None
        one_launch()
    assert refused == [2048, 1024]


def test_a_compilers_reason_is_found_in_its_report():
    report = "///---[ERROR][Triton][BEG]---\nloc(1): error: ub overflow.\nnote: see here"
    assert first_line_of(RuntimeError(report)) == "RuntimeError: loc(1): error: ub overflow"
    assert first_line_of(MemoryError()) == "MemoryError"


def test_the_calculator_takes_and_names_each_backend(tmp_path, warnings, monkeypatch):
    require_triton()
    library_or_skip()
    path, copper = tmp_path / "model.pth", rattled(bulk("Cu", cubic=True))
    torch.save(amplified_model(SHAPE).as_checkpoint(), path)
    plain = Calculator(path, "cpu", enable_op_fusion=False)
    assert (plain.kernels, Calculator(path, "cpu").kernels) == ("plain", "native")
    for name in ("portable", "native", "triton"):
        calculator = Calculator(path, "cpu", kernels=name)
        assert calculator.kernels == name
        assert_allclose(calculator.get_forces(copper), plain.get_forces(copper), atol=1e-4)
    with pytest.raises(InputError, match=r'for float32 on a CPU\. Use kernels="auto"'):
        Calculator(path, "cpu", kernels="native", dtype="float64")
    with pytest.raises(InputError, match='kernels="native" contradicts enable_op_fusion=False'):
        Calculator(path, "cpu", kernels="native", enable_op_fusion=False)


def test_a_run_may_change_its_kernels(cli, workspace, warnings, monkeypatch):
    library_or_skip()
    flags = [*jobs.TINY, "--no-use_amp"]
    assert "Kernels: portable" in cli(*flags, "--epochs", 1, "--kernels", "portable")
    assert "Kernels: native" in cli(*flags, "--epochs", 2, "--kernels", "native")
    files = ["--load_model_path", "results", "--data_path", "test.xyz", "--output", "out.xyz"]
    assert "Kernels: plain" in cli("predict", *files, "--no-enable_op_fusion")
    monkeypatch.setattr(choice, "is_interpreted", lambda: False)
    for command in (flags, ["predict", *files], ["check", *flags], ["bench"]):
        assert "need TRITON_INTERPRET=1" in cli(*command, "--kernels", "triton", status=2)


def test_ranks_go_on_together_when_one_steps_down(workspace):
    library_or_skip()
    arguments = [*jobs.TINY, "--no-use_amp", "--epochs", 1]
    (workspace / "without_compiler.py").write_text(
        "import os, runpy\n"
        "if os.environ['OMPI_COMM_WORLD_RANK'] == '1':\n"
        "    os.environ['CXX'] = 'false'\n"
        "runpy.run_module('mpi_train', run_name='__main__')\n"
    )
    output = jobs.run(workspace, arguments, ranks=2, module="without_compiler")
    assert "Kernels, by rank: native, plain" in output
    assert output.count("The native kernels are off") == 1
    assert jobs.summary(workspace / "results")["status"] == "finished"
