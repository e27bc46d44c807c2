"""The slow-link options, with each rank standing for a host."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from mpi_train.config.train import TrainConfig
from mpi_train.parallel.codecs import BLOCK, codec_for
from mpi_train.parallel.link import LinkSettings, settings_for_link, slow_link_advice
from mpi_train.startup.recipe.hosts import best_settings
from mpi_train.step.local_sgd import LocalSteps
from tests import in_turn, jobs, sabotage

SLOW_LINK = [*jobs.EXACT, "--epochs", 3, "--num_blocks", 2]


def test_rounding_errors_do_not_add_up(tmp_path):
    output = jobs.run(tmp_path, [], ranks=3, module="tests.parallel.sum_on_wire")
    assert output.count("carried forward") == 3


def test_rounding_errors_keep_their_size_when_the_loss_scale_or_the_precision_changes(tmp_path):
    jobs.run(tmp_path, [], ranks=2, module="tests.parallel.changing_scale")


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("count", [0, 1, BLOCK, 1000])
def test_integers_are_within_half_a_level_of_their_blocks_values(bits, count):
    codec = codec_for(f"int{bits}", np.dtype("f4"))
    sizes = np.repeat([1e-20, 0, 1, 1e20, 1, 1, 1, 1], BLOCK)[:count]
    values = (sizes * np.random.RandomState(0).uniform(-1, 1, count)).astype(np.float32)
    code = codec.encode(values)
    assert len(code) == codec.size(count) <= (count + BLOCK) * (bits + 0.25) / 8
    assert (np.abs(codec.decode(code, count) - values) <= sizes / (2**bits - 2)).all()


@pytest.mark.parametrize(("dtype", "sync_every"), [("int4", 1), ("int8", 3)])
def test_hosts_stay_identical_learn_and_resume_bit_for_bit(cli, workspace, dtype, sync_every):
    arguments = [*SLOW_LINK, "--exchange_dtype", dtype, "--sync_every", sync_every]
    hosts = {"ranks_per_host": 1, "record_weights": True}
    output = jobs.run(
        workspace, [*arguments, "--save_path", "whole"], ranks=2, **sabotage.options(**hosts)
    )
    assert "round the update differently" not in output
    assert (workspace / "weights.0").read_bytes() == (workspace / "weights.1").read_bytes()

    cli(*SLOW_LINK, "--save_path", "exact")
    rows, exact = jobs.history("whole"), jobs.history("exact")
    assert rows[-1]["valid_loss"] != exact[-1]["valid_loss"], "the options had no effect"
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]
    assert rows[-1]["valid_loss"] == pytest.approx(exact[-1]["valid_loss"], rel=0.3)

    stop = sabotage.options(rank=1, step=5, action="SIGUSR1", **hosts)
    jobs.run(workspace, arguments, ranks=2, status=75, **stop)
    jobs.run(workspace, arguments, ranks=2, **sabotage.options(**hosts))
    jobs.assert_same_run("results", "whole", tolerance=0)

    assert "Continuing after 3 epochs" in cli(*arguments, "--epochs", 4)  # on one host


def test_an_epochs_rounds_are_even_and_keep_their_ends_when_continued():
    def lengths(first):
        steps = LocalSteps.__new__(LocalSteps)
        settings = SimpleNamespace(steps_per_epoch=17, sync_every=8)
        steps.state = SimpleNamespace(settings=settings, progress=SimpleNamespace(step=first))
        steps.stepper = SimpleNamespace(planner=SimpleNamespace(plans=iter))
        steps._round = lambda plans, _: len(list(plans))
        return list(steps.take(range(first, 17), None))

    assert [lengths(first) for first in (0, 6, 8)] == [[6, 6, 5], [6, 5], [4, 5]]


def test_one_flag_chooses_for_the_measured_link_and_a_continued_run_keeps_that(workspace):
    arguments = [*SLOW_LINK, "--slow_link"]
    by_hand = [*SLOW_LINK, "--exchange_dtype", "int4", "--sync_every", 4, "--save_path", "by_hand"]
    stop = {"status": 75, "rank": 1, "step": 5, "action": "SIGUSR1"}
    slow, fast, _ = in_turn.run(
        workspace,
        in_turn.job(2, arguments, ranks_per_host=1, bytes_per_second=1, **stop),
        in_turn.job(2, arguments, ranks_per_host=1, bytes_per_second=1e15),
        in_turn.job(2, by_hand, ranks_per_host=1),
    )
    row = r"exchange_dtype +int4 +(a step takes.*)\n.*sync_every +4 "
    assert re.search(row, slow)[1] == re.search(row, fast)[1]
    jobs.assert_same_run("results", "by_hand", tolerance=0)


def test_a_given_option_stays_and_latency_is_not_met_with_fewer_bits():
    present = LinkSettings()
    assert settings_for_link(lambda own: 1 + 5 * own.traffic, present, ["sync_every"]) == (
        "int4",
        1,
    )
    assert settings_for_link(lambda own: 1 + 0.4 / own.sync_every, present).sync_every == 16


def test_a_large_batch_keeps_synchronous_steps_on_a_slower_link():
    def expect(timing, link, own):
        return SimpleNamespace(step=1 + own.traffic)

    chosen = [
        best_settings(
            SimpleNamespace(expect=expect),
            SimpleNamespace(batch_growth=growth),
            None,
            TrainConfig(),
        )
        for growth in (1, 4)
    ]
    assert chosen[0].sync_every > chosen[1].sync_every == 1


@pytest.mark.parametrize(
    ("exchange", "present", "advice"),
    [
        (0.1, ("fp32", 1), None),
        (0.18, ("fp32", 1), "--exchange_dtype bf16, or a larger --batch_size"),
        (0.3, ("fp32", 1), "--exchange_dtype int8, or a larger --batch_size"),
        (1.0, ("fp32", 1), "--exchange_dtype int4 --sync_every 4, or a larger --batch_size"),
        (1.0, ("int4", 32), "a larger --batch_size"),
    ],
)
def test_advice_names_the_next_setting_to_try(exchange, present, advice):
    assert slow_link_advice(1.0, exchange, LinkSettings(*present)) == advice
