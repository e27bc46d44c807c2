"""What a release stored opens whole, and continues. tools/store_samples.py writes the samples."""

import json
import math
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch

from mpi_train import Calculator
from mpi_train.model.files import read_model
from mpi_train.run_folder.checkpoints import read_checkpoint
from mpi_train.startup import upgrade
from mpi_train.startup.resume import KEPT_OPTIONS
from mpi_train.training.job import Job
from tests import jobs, sabotage

STORED = jobs.REPOSITORY / "tests" / "stored"
SAMPLES = [path.parent for path in sorted(STORED.glob("*/*/sample.json"))]
JSON_KEYS = ("identity", "progress", "ledger")

every_sample = pytest.mark.parametrize(
    "stored", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}"
)


@pytest.fixture
def run(stored, tmp_path, monkeypatch):
    """A copy of the sample, in a working directory that has its data."""
    monkeypatch.chdir(shutil.copytree(stored.parent, tmp_path / "copy"))
    return Path(stored.name)


def record_of(folder):
    return json.loads((folder / "sample.json").read_text())


def leaves(value, path=""):
    if path.endswith(JSON_KEYS):
        value = json.loads(value)
    if path.endswith("/settings/reference_energies") and isinstance(value, str):
        value = [value]  # 0.1.0 took one word
    if isinstance(value, dict | list) and value:
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(part, f"{path}/{key}")
    else:
        yield path, value


def contents_of(folder):
    """Each tensor and value by its path, read without the code under test."""
    content = torch.load(folder / "checkpoint.pt", weights_only=True)
    del content["format"], content["written_by"], content["serial"]
    if population := content["state"].get("population"):
        for member in population["members"]:
            del member["progress"]  # never read: the ledger has it
    return {path: value for path, value in leaves(content) if "is_from_format_1" not in path}


def is_same(path, now, then):
    if isinstance(then, torch.Tensor):
        return now.dtype == then.dtype and torch.equal(now, then)
    if path.endswith("/best_epoch") and then == 0:
        return not now  # "none yet", however a later format spells it
    return now == then


def assert_predicts_as_before(folder):
    atoms = ase.io.read("test.xyz", 0, parallel=False)
    for name, expected in record_of(folder)["predictions"].items():
        calculator = Calculator(folder / name, device="cpu", dtype="float64")
        for label, value in expected.items():
            actual = calculator.get_property(label, atoms)
            np.testing.assert_allclose(actual, value, rtol=1e-7, atol=1e-9, err_msg=name)


def test_each_kind_of_run_has_a_sample():
    kinds = {"soap", "muon_replay", "sync_every", "committee", "pbt", "snes", "first_epoch"}
    kinds |= {"soap_defaults", "large_batch", "slow_link"}
    assert kinds <= {path.name for path in SAMPLES}


@every_sample
def test_the_upgraded_settings_have_every_option_that_changes_the_result(run):
    missing = sorted(
        set(KEPT_OPTIONS) - set(upgrade.with_layout(read_checkpoint(run)).identity.settings)
    )
    assert not missing, (
        f"Stored runs have no value for {missing}. In startup/upgrade.py, give each the "
        "value that describes what those runs did (for 0.1: OPTIONS_SINCE_0_1)."
    )


@every_sample
def test_its_models_predict_as_before(run):
    assert_predicts_as_before(run)


@every_sample
def test_it_restores_all_that_it_holds(cli, stored, run, monkeypatch):
    """The job is given no setting, and saves its state again before it takes a step."""
    for model in run.rglob("*.pth"):
        model.unlink()
    Path("start.pth").unlink()
    if (hosts := record_of(run)["hosts"]) > 1:
        plan = sabotage.options(ranks_per_host=1, stop_when_restored=True)
        jobs.run(Path.cwd(), ["--save_path", run], ranks=hosts, status=75, **plan)
    else:
        monkeypatch.setattr(Job, "_announce_progress", sabotage.save_and_stop)
        cli("--save_path", run, status=75)
    assert read_checkpoint(run).serial > read_checkpoint(stored).serial
    then, now = contents_of(stored), contents_of(run)
    if stored == STORED / "0.1.0/committee":  # which had stored another member's as the start's
        then["/start/model/normalizer.shift"] = then[
            "/state/population/members/0/reference_energies"
        ]
    assert not [path for path in then if path not in now], "These were dropped."
    assert not [path for path in then if not is_same(path, now[path], then[path])]
    assert_predicts_as_before(run)
    if "best_model.pth" not in record_of(run)["predictions"]:
        assert not (run / "best_model.pth").exists()


@every_sample
def test_its_config_toml_trains_it_to_its_end(cli, stored, run, monkeypatch):
    """The file has the --max_time that stopped the run. Today's recipe has no say in it."""
    monkeypatch.setattr("mpi_train.startup.recipe.defaults.BATCH_COST_FACTOR", 100)
    monkeypatch.setattr("mpi_train.startup.recipe.defaults.WARM_UP_PART", 0.5)
    flags = ["--max_time", "1h", "--no-use_amp"]  # as on the machine that wrote it
    assert "Continuing after" in cli("--config", run / "config.toml", *flags)
    summary, rows = jobs.summary(run), jobs.history(run)
    assert summary["status"] == "finished" and (run / "best_model.pth").exists()
    assert len(rows) == record_of(run)["settings"]["epochs"]
    assert all(math.isfinite(row["valid_loss"]) for row in rows)
    state = read_checkpoint(stored).state
    if "population" not in state:  # where another member may end as the best
        earlier = json.loads(state["progress"])["history"]
        assert rows[: len(earlier)] == earlier
        if as_its_release_ended := record_of(run).get("last_train_loss"):
            assert rows[-1]["train_loss"] == pytest.approx(as_its_release_ended, rel=2e-3)
    assert not any("read differently" in warning for warning in summary["warnings"])
    assert read_model(run / "best_model.pth").record.drift == 0  # so that it is never marked
    models = {path: path.read_bytes() for path in run.rglob("*.pth")}
    assert "already finished" in cli("--config", run / "config.toml")
    assert jobs.history(run) == rows and all(
        own == path.read_bytes() for path, own in models.items()
    )


@every_sample
def test_the_command_that_began_it_is_accepted(cli, run, monkeypatch):
    monkeypatch.setattr(Job, "_announce_progress", sabotage.save_and_stop)
    flags = [f"--{name}={value}" for name, value in record_of(run)["settings"].items()]
    cli(*flags, "--save_path", run, status=75)


def test_a_start_that_was_written_again_with_other_bytes_is_the_same_model(
    cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(STORED / "0.1.0", tmp_path / "copy"))
    torch.save(torch.load("start.pth") | {"training_record": None}, "start.pth")
    command = ["--save_path", "soap_defaults", "--load_model_path"]
    assert "is not the model" in cli(*command, "snes/last_model.pth", status=2)
    assert "Continuing after" in cli(*command, "start.pth")


def test_an_upgrade_reaches_every_record_of_progress():
    state = upgrade.with_layout(read_checkpoint(STORED / "0.1.0" / "pbt")).state
    values = dict(leaves(state))
    records = [path.removesuffix("best_epoch") for path in values if path.endswith("/best_epoch")]
    assert [values[f"{record}start"] for record in records] == [{}] * 5


def test_a_run_with_outer_steps_goes_on_as_its_writer_did(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format_1_outer_steps", tmp_path / "copy"))
    assert "Continuing after 1 epochs and 1 steps" in cli()
    rows, expected = jobs.history("results"), jobs.history("expected")
    assert rows[0]["train_loss"] == expected[0]["train_loss"] and len(rows) == len(expected)
    # Loosely, since a stored run continues with the present code.
    assert rows[-1]["train_loss"] == pytest.approx(expected[-1]["train_loss"], rel=0.2)
