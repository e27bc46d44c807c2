import ase.io
import pytest
import torch
from numpy.testing import assert_allclose

from tests import jobs, sabotage
from tests.devices.recording import recording_card
from tests.devices.stand_in import StandIn, stand_in_device

SHORT = [*jobs.TINY, "--epochs", 2, "--no-use_amp", "--trainable_shift"]
ROUNDING = 2e-5  # a hundredth of one update


def test_the_stand_in_catches_what_a_card_would():
    with stand_in_device():
        on_device = torch.arange(3.0).to("meta")
        assert (on_device * 2).cpu().tolist() == [0, 2, 4]
        with pytest.raises(RuntimeError, match="mixes"):
            on_device + torch.ones(3)
        with pytest.raises(RuntimeError, match="float64"):
            on_device.double()
        with pytest.raises(TypeError):
            on_device.numpy()
        bias, rows, weight = (torch.ones(2, count, 3).to("meta") for count in (1, 0, 3))
        with pytest.raises(RuntimeError, match="aclnnBaddbmm"):
            torch.baddbmm(bias, rows, weight)


@pytest.mark.parametrize(("card", "place"), [(stand_in_device, "meta"), (recording_card, "cpu")])
def test_the_stand_ins_add_in_any_order(card, place):
    with card():
        rows, index = torch.tensor([1e8, 1, -1e8]).to(place), torch.tensor([0, 0, 0]).to(place)
        assert {rows.new_zeros(1).index_add_(0, index, rows).item() for _ in range(20)} == {0, 1}


@pytest.mark.parametrize("fusion", ["--enable_op_fusion", "--no-enable_op_fusion"])
def test_training_resuming_and_predicting_give_the_cpus_result(cli, workspace, fusion):
    predict = ["predict", "--data_path", "test.xyz", "--load_model_path"]
    cli(*SHORT, "--save_path", "cpu")
    cli(*predict, "cpu", "--output", "cpu.xyz")
    with stand_in_device():
        cli(*SHORT, fusion, "--max_time", "0.001s", status=75)
        cli(*SHORT, fusion, "--test_data_path", "train.xyz")
        cli(*predict, "results", "--output", "card.xyz", fusion)
    jobs.assert_same_run("results", "cpu", tolerance=ROUNDING)
    found, expected = (ase.io.read(name, ":", parallel=False) for name in ("card.xyz", "cpu.xyz"))
    for ours, theirs in zip(found, expected, strict=True):
        for name, values in theirs.calc.results.items():
            assert_allclose(ours.calc.results[name], values, rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("rule", ["muon", "soap"])
def test_the_matrix_rules_resume_on_the_device_and_learn_as_on_the_cpu(cli, workspace, rule):
    arguments = [*SHORT, "--optimizer", rule]
    cli(*arguments, "--save_path", "cpu")
    with stand_in_device():
        cli(*arguments, "--max_time", "0.001s", status=75)
        cli(*arguments)
    found, expected = (jobs.history(folder)[-1]["valid_loss"] for folder in ("results", "cpu"))
    assert found == pytest.approx(expected, rel=0.05)


def test_two_ranks_never_hand_mpi_a_device_tensor(cli, workspace):
    cli(*SHORT, "--save_path", "cpu")
    output = jobs.run(workspace, SHORT, ranks=2, **sabotage.options(stand_in=True))
    assert "MPI is given pinned host memory, because rank 0" in output
    jobs.assert_same_run("results", "cpu", tolerance=ROUNDING)


def test_a_step_waits_for_the_device_once(cli, workspace):
    reads = []
    for batch_size in (14, 2):
        with stand_in_device() as memory:
            cli(*jobs.TINY, "--epochs", 1, "--batch_size", batch_size, "--overwrite")
        reads.append(memory.reads_by_host)
    assert reads[1] - reads[0] == 7 - 1


def test_padded_batches_give_the_same_run(cli, workspace, monkeypatch):
    cli(*SHORT, "--save_path", "cpu")
    monkeypatch.setattr(StandIn, "wants_fixed_shapes", True)
    with stand_in_device():
        cli(*SHORT)
    jobs.assert_same_run("results", "cpu", tolerance=ROUNDING)


def test_float64_is_refused_where_the_device_lacks_it(cli, workspace):
    with stand_in_device():
        assert "has no float64" in cli(*jobs.EXACT, status=2)
