"""The slow-link options, with each rank standing for a host."""

import pytest

from mpi_train.parallel.link_model import slow_link_advice
from tests import jobs, sabotage

SLOW_LINK = [*jobs.EXACT, "--epochs", 3, "--num_blocks", 2, "--exchange_dtype", "bf16"]


def test_bf16_rounding_errors_do_not_add_up(tmp_path):
    output = jobs.run(tmp_path, [], ranks=3, module="tests.mpi.sum_on_wire")
    assert output.count("carried forward") == 3


@pytest.mark.parametrize("sync_every", [1, 3])
def test_hosts_stay_identical_learn_and_resume_bit_for_bit(cli, workspace, sync_every):
    arguments = [*SLOW_LINK, "--sync_every", sync_every]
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


@pytest.mark.parametrize(
    ("exchange", "is_bf16", "sync_every", "advice"),
    [
        (0.1, False, 1, None),
        (0.18, False, 1, "--exchange_dtype bf16, or a larger --batch_size"),
        (0.3, False, 1, "--exchange_dtype bf16 --sync_every 4, or a larger --batch_size"),
        (1.0, False, 1, "--exchange_dtype bf16 --sync_every 8, or a larger --batch_size"),
        (1.0, True, 32, "a larger --batch_size"),
    ],
)
def test_advice_names_the_next_setting_to_try(exchange, is_bf16, sync_every, advice):
    assert slow_link_advice(1.0, exchange, is_bf16, sync_every) == advice
