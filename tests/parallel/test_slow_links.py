"""The slow-link options, with each rank standing for a host."""

from types import SimpleNamespace

import numpy as np
import pytest

from mpi_train.parallel.codecs import BLOCK, codec_for
from mpi_train.step.local_sgd import LocalSteps
from tests import jobs, sabotage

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
        steps._round = lambda batches, _: len(batches)
        return list(steps.take(range(first, 17), None))

    assert [lengths(first) for first in (0, 6, 8)] == [[6, 6, 5], [6, 5], [4, 5]]


def test_hosts_raise_their_rate_to_a_limit_and_momentum_makes_up_the_rest():
    def outer(hosts, lr, steps, rates=(1, 1), is_held=False):
        local = LocalSteps.__new__(LocalSteps)
        local.world = SimpleNamespace(host_count=hosts)
        local.state = SimpleNamespace(
            settings=SimpleNamespace(
                lr=lr,
                highest_local_rate=4.0,
                outer_momentum=None,
                soap_momentum=0.9,
                drift_target=1,
            ),
            progress=SimpleNamespace(epoch=0, refines_the_start=lambda *_: is_held),
            steps_taken=0,
            learning_rate=lambda step: rates[step > 0],
        )
        return local._gains()[0], local._momentum(steps)

    assert 2 < outer(4, 1.0, 200, is_held=True)[0] < 3
    assert outer(4, 1.0, 200) == (4, 0)
    assert outer(8, 1.0, 200) == pytest.approx((4, 0.5))
    assert outer(2, 9.0, 200) == pytest.approx((1, 0.5))
    assert outer(8, 1.0, 2)[1] < 0.1 and outer(8, 1.0, 200, rates=(1, -1))[1] == 0
