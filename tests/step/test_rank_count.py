"""The number of ranks changes the speed, and not the result."""

import ase.io
import numpy as np
import pytest

from tests import jobs, sabotage

THREE_EPOCHS = [*jobs.EXACT, "--epochs", 3]


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_any_number_of_ranks_gives_the_same_run(reference, workspace, ranks):
    """Five ranks are more than a batch has structures, and the last batch has only two."""
    arguments = [*THREE_EPOCHS, "--balance", "speed", "--micro_batch_edges", 100 * ranks]
    output = jobs.run(workspace, arguments, ranks=ranks)
    jobs.assert_same_run("results", reference / "results")
    assert jobs.summary("results")["ranks"] == ranks
    assert output.count("train: Loss:") == 3


def test_sixteen_ranks_on_a_batch_of_five(cli, workspace):
    arguments = [*jobs.EXACT, "--epochs", 1, "--batch_size", 5]
    cli(*arguments, "--save_path", "one")
    jobs.run(workspace, arguments, ranks=16)
    jobs.assert_same_run("results", "one")


def test_uneven_hosts_give_the_same_run(cli, workspace):
    """With two blocks, the exchange of one overlaps the computation of the other."""
    arguments = [*THREE_EPOCHS, "--num_blocks", 2]
    cli(*arguments, "--save_path", "one")
    jobs.run(workspace, arguments, ranks=3, **sabotage.options(ranks_per_host=2))
    jobs.assert_same_run("results", "one")


def test_short_fp32_runs_agree_and_other_instruction_sets_get_the_same_bits(cli, workspace):
    arguments = [*jobs.TINY, "--epochs", 2, "--no-use_amp", "--units", 24]
    cli(*arguments, "--save_path", "one")
    older = {"ATEN_CPU_CAPABILITY": "default", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"}
    plan = sabotage.options(rank=1, environment=older, record_weights=True)
    output = jobs.run(workspace, arguments, ranks=2, **plan)
    jobs.assert_same_run("results", "one", tolerance=2e-3)
    assert "round the update differently" not in output
    assert (workspace / "weights.0").read_bytes() == (workspace / "weights.1").read_bytes()


def test_ranks_may_differ_in_their_precision(workspace):
    plan = sabotage.options(in_bf16=[0], record_weights=True)
    assert "bfloat16 products" in jobs.run(workspace, [*jobs.TINY, "--epochs", 1], ranks=2, **plan)
    assert (workspace / "weights.0").read_bytes() == (workspace / "weights.1").read_bytes()


def test_weights_that_come_apart_are_made_equal_again(workspace):
    plan = sabotage.options(rank=1, round_differently=True, record_weights=True)
    output = jobs.run(workspace, [*jobs.EXACT, "--epochs", 1], ranks=2, **plan)
    assert output.count("round the update differently") == 1
    assert (workspace / "weights.0").read_bytes() == (workspace / "weights.1").read_bytes()


def test_predictions_keep_their_order_on_three_ranks(cli, reference, workspace):
    arguments = ["predict", "--load_model_path", reference / "results", "--data_path", "train.xyz"]
    cli(*arguments, "--output", "one.xyz")
    assert "Warning" not in jobs.run(workspace, [*arguments, "--output", "three.xyz"], ranks=3)
    files = (ase.io.read(name, ":", parallel=False) for name in ("one.xyz", "three.xyz"))
    for one, three in zip(*files, strict=True):
        np.testing.assert_array_equal(three.positions, one.positions)
        np.testing.assert_allclose(three.get_forces(), one.get_forces(), atol=1e-5)


def test_each_rank_leaves_a_trace_with_named_phases(workspace):
    output = jobs.run(workspace, [*jobs.TINY, "--epochs", 2, "--enable_profiling"], ranks=2)
    assert "rank  data  compute  waiting  exchange  optimizer" in output
    for rank in range(2):
        trace = (workspace / "profiles" / f"rank{rank}.json").read_text()
        assert all(f'"{phase}"' in trace for phase in ("compute", "exchange", "optimizer"))
