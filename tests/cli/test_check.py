import re
from pathlib import Path

import pytest
from ase.calculators.emt import EMT

from mpi_train.devices.precision import Precision
from mpi_train.model.m3gnet.backends import choice, predictor
from mpi_train.optim import soap
from mpi_train.startup.recipe.plan import HostCosts
from tests import jobs, sabotage
from tests.devices.stand_in import stand_in_device
from tests.startup.cells import cells, isolated, write


def test_check_reports_ranks_self_test_link_data_and_speed_and_writes_no_run(workspace):
    output = jobs.run(
        workspace, ["check", *jobs.TINY], ranks=2, **sabotage.options(ranks_per_host=1)
    )
    assert len(re.findall(r"^  [01]( +ok \(\S+\)){4}$", output, re.MULTILINE)) == 2
    assert re.search(r"Link between the 2 hosts: [\d,]+ µs, [\d,]+ Mbit/s", output)
    assert "Training data: 14 frames" in output
    assert re.search(r"Expected at --batch_size 4: \d+ ms a step", output)
    assert not (workspace / "results").exists()


def test_the_forecast_follows_from_the_measured_times(cli, workspace, monkeypatch):
    costs = HostCosts(fixed=0.5, per_edge=0.0, update=0.2)
    monkeypatch.setattr("mpi_train.startup.recipe.host_timing._costs_of", lambda *_: costs)
    assert "700 ms a step, 4.9 s an epoch" in cli("check", *jobs.TINY, "--batch_size", 2)


def test_check_needs_neither_data_nor_a_model(cli, workspace):
    Path("train.xyz").unlink()
    output = cli("check", "--load_model_path", "absent.pth")
    assert "`train` will stop at this" in output and output.count("ok (") == 4


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize("flag", ["--no-enable_op_fusion", "--no-use_amp"])
def test_a_path_that_fails_on_the_device_is_named(cli, workspace, monkeypatch, command, flag):
    if flag == "--no-use_amp":
        operand = Precision.operand
        monkeypatch.setattr(
            Precision,
            "operand",
            lambda self, x: operand(self, x * (2 if self.operand_dtype else 1)),
        )
    else:  # as where an operator lacks a second derivative, at sizes that the first check has not
        monkeypatch.setattr(choice, "fault_of", lambda *_, **__: None)
        derive = predictor.prediction_from
        monkeypatch.setattr(
            predictor, "prediction_from", lambda e, g, at: derive(e, g.detach(), at)
        )
    with stand_in_device():
        assert f"Pass {flag}, and" in cli(command, *jobs.TINY, "--epochs", 1, "--use_amp", status=1)
        cli(command, *jobs.TINY, "--epochs", 1, flag)


@pytest.mark.parametrize("command", ["train", "check"])
def test_an_optimizer_that_fails_on_the_device_is_named(cli, workspace, monkeypatch, command):
    absorb = soap.Side.absorb
    monkeypatch.setattr(
        soap.Side, "absorb", lambda side, g, decay: g.is_meta or absorb(side, g, decay)
    )
    with stand_in_device():
        arguments = [command, *jobs.TINY, "--epochs", 1, "--optimizer"]
        assert "Pass --optimizer adamw" in cli(*arguments, "soap", status=1)
        cli(*arguments, "adamw")


def test_check_takes_a_populations_flags(cli, workspace):
    assert "no step time" in cli("check", *jobs.TINY, "--optimizer", "snes", "--population", 4)


def _of_two_codes():
    shifted = cells("Cu4", seed=1, offsets={"Cu": -0.3})
    return ["--train_data_path", write("a.xyz", cells("Cu4")), write("b.xyz", shifted)]


def _with_an_impossible_atom():
    return ["--train_data_path", write("a.xyz", [*cells("Cu4"), isolated("Cu", 900)])]


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        (lambda: [*jobs.TINY, *_of_two_codes()], "energy_offsets"),
        (lambda: [*jobs.TINY, *_with_an_impossible_atom()], "isolated_atoms"),
        (lambda: [*jobs.TINY, "--cutoff", 0.5], "Raise --cutoff"),
        (lambda: ["--load_model_path", "absent.pth"], "absent.pth"),
    ],
)
def test_check_refuses_what_train_refuses_and_before_its_timings(cli, workspace, flags, part):
    checked, trained = (cli(command, *flags(), status=2) for command in ("check", "train"))
    assert part in checked and "A training step" not in checked
    assert checked.partition("Error: ")[2] == trained.partition("Error: ")[2]


def test_check_refuses_a_stress_of_the_wrong_sign(cli, workspace, released_model):
    frames = cells("Cu4")
    for index, atoms in enumerate(frames):
        atoms.set_cell(atoms.cell * (0.96 + 0.01 * index), scale_atoms=True)
        atoms.calc = EMT()
        atoms.calc.results["stress"] = -atoms.get_stress()
    assert "wrong sign" in cli("check", "--train_data_path", write("a.xyz", frames), status=2)


def test_check_judges_a_stored_run_by_its_own_settings(cli, workspace):
    data = _of_two_codes()
    cli(*jobs.TINY, *data, "--epochs", 1, "--accept", "energy_offsets")

    def content():
        return {path: path.read_bytes() for path in Path("results").iterdir()}

    before = content()
    assert "would continue the run in results" in cli("check", *data)
    assert "cannot be continued" in cli("check", *data, "--seed", 1, status=2)
    assert "energy_offsets" in cli("check", *jobs.TINY, *data, "--overwrite", status=2)
    assert content() == before


def test_without_data_an_option_that_contradicts_the_model_is_refused(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = jobs.REPOSITORY / "tests/stored/0.2.0/start.pth"
    assert "--units 77 differs" in cli("check", "--load_model_path", start, "--units", 77, status=2)
