import json
import sys
from pathlib import Path
from types import SimpleNamespace

import ase.io
import pytest
import torch
from ase.calculators.singlepoint import SinglePointCalculator

from mpi_train.cli.commands import bench
from mpi_train.config.bench import BenchConfig
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION
from mpi_train.diagnostics import models, scenarios
from mpi_train.diagnostics.bench import measuring, runners
from mpi_train.diagnostics.bench.counting import OperationCounter
from mpi_train.diagnostics.bench.floor import operations_per_edge
from mpi_train.diagnostics.bench.runners import OwnSteps, flags_of
from mpi_train.diagnostics.stock import StockRunner
from mpi_train.errors import InputError
from mpi_train.loss import Loss
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.optim.soap import Soap
from tests import jobs
from tests.structures import SMALL, relative_error, skewed_crystal

QUICK = {"device": "cpu", "shapes": ("1M",), "batch_size": 2, "repeats": 1, "water_atoms": 24}


@pytest.fixture
def report_of(tmp_path, monkeypatch):
    monkeypatch.setitem(models.SHAPES, "1M", SMALL)

    def run(**settings):
        bench.run_alone(BenchConfig(**QUICK | settings, output=str(tmp_path / "bench.json")))
        return json.loads((tmp_path / "bench.json").read_text())

    return run


@pytest.fixture
def epoch_seconds(monkeypatch):
    """To fill, by path and for SOAP's "search": the only times by which the clock moves."""
    seconds, passed, run_epoch = {}, [], measuring.Trial.run_epoch

    def run_and_tick(trial):
        run_epoch(trial)
        passed.append(seconds[trial.path])

    monkeypatch.setattr(measuring.Trial, "run_epoch", run_and_tick)
    monkeypatch.setattr(Soap, "realign", lambda _: passed.append(seconds["search"]))
    monkeypatch.setattr(measuring, "matrix_rate", lambda *_: 1e9)
    clock = SimpleNamespace(perf_counter=lambda: sum(passed))
    monkeypatch.setattr("mpi_train.devices.device.time", clock)
    return seconds


def test_every_scenario_without_stock(report_of, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mattersim.forcefield.potential", None)
    report = report_of(paths=("stock", "plain", "fused"))
    rows = {(row["scenario"], row["path"], row["precision"][:4]): row for row in report["results"]}
    assert set(rows) == {
        (scenario, path, precision)
        for scenario in ("molecules", "cells", "water")
        for path in ("plain", "fused")
        for precision in ("fp32", "bf16")
    }
    printed = capsys.readouterr().out
    for row in rows.values():
        assert row["speedup_over_stock"] is None
        assert row["synchronisations"] == 0
        assert row["structures_per_second"] == pytest.approx(2 / row["step_seconds"])
        assert f" {row['edges_per_second']:,.0f} " in printed


@pytest.mark.parametrize("task", ["train", "predict", "dynamics"])
def test_beside_stock(stock, report_of, epoch_seconds, task):
    epoch_seconds.update(stock=6, fused=2, portable=2)
    steps = 10 if task == "dynamics" else 2
    settings = {
        "paths": ("stock", "fused" if task == "dynamics" else "portable"),
        "precisions": ("fp32",),
        "scenarios": ("molecules",),
    }
    theirs, ours = report_of(task=task, **settings)["results"]
    assert [row["step_seconds"] * steps for row in (theirs, ours)] == pytest.approx([6, 2])
    assert (theirs["speedup_over_stock"], ours["speedup_over_stock"]) == (1, 3)
    assert ours["structures_per_second"] == (5 if task == "dynamics" else 2)
    assert theirs["synchronisations"] > 0
    assert theirs["operations"] > ours["operations"]


def test_both_sides_do_the_same_training(stock, monkeypatch):
    config = BenchConfig(scenarios=("cells",), batch_size=2, micro_batch_edges=100)
    (scenario,) = scenarios.scenarios_for(config)
    monkeypatch.setitem(models.SHAPES, "1M", SMALL)
    model, device = models.random_model("1M"), Device()
    before = model.edge_encoder.detach().clone()
    theirs = StockRunner(scenario, model, device)
    ours = OwnSteps(scenario, model, device, flags_of("fused", scenario, config), FULL_PRECISION)
    theirs.train([0, 1])
    ours([0, 1])
    expected = theirs.potential.model.state_dict()["edge_encoder.mlp.0.linear.weight"]
    assert relative_error(model.edge_encoder.detach() - before, expected - before) < 1e-2


def test_the_default_path_takes_trains_batch_and_its_part_of_the_search(
    report_of, epoch_seconds, monkeypatch
):
    epoch_seconds.update(fused=1, default=1, search=64)
    search, whitened = runners.search_seconds, []

    def watched_search(optimizer, device):
        whitened.append(getattr(optimizer.rule, "whitening", None) is not None)
        return search(optimizer, device)

    monkeypatch.setattr(runners, "search_seconds", watched_search)
    settings = {"precisions": ("fp32",), "scenarios": ("molecules",), "batch_size": None}
    adam, default = report_of(paths=("fused", "default"), **settings)["results"]
    assert (adam["batch_size"], adam["epoch_seconds"]) == (16, [1])
    assert (default["batch_size"], default["epoch_seconds"]) == (4, [1 + 8 * 64 / 32])
    assert whitened == [False, True]


BRIEF = ["bench", "--shapes", "1M", "--scenarios", "molecules", "--paths", "default"]
BRIEF += ["--batch_size", 2, "--steps", 1, "--repeats", 1, "--precisions", "fp32"]


def test_on_one_rank_it_needs_no_mpi_library(tmp_path):
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py" / "__init__.py").write_text("")  # which hides the real one
    assert "\n  default " in jobs.run(tmp_path, BRIEF)


def test_under_a_launcher_it_shows_scaling_beside_a_control(tmp_path):
    output = jobs.run(tmp_path, [*BRIEF, "--output", "bench.json"], ranks=2)
    report = json.loads((tmp_path / "bench.json").read_text())
    (found,) = report["scaling"]
    assert len(report["results"]) == 1 and (found["ranks"], found["batch_size"]) == (2, 2)
    assert found["phase_seconds"]["exchange"] > 0
    assert output.count(f"{found['together'] / found['unconnected']:.0%} of unconnected jobs") == 1


def test_a_file_is_repeated_to_fill_the_steps(report_of, tmp_path, capsys):
    atoms = skewed_crystal()
    atoms.calc = SinglePointCalculator(atoms, energy=-1.0, forces=atoms.positions)
    ase.io.write(tmp_path / "three.xyz", [atoms] * 3)
    report_of(data_path=(str(tmp_path / "three.xyz"),), steps=4, paths=("fused",))
    assert "three.xyz, 1M shape: 4 steps of 2 structures, 8 atoms" in capsys.readouterr().out


def test_a_path_that_runs_out_of_memory_is_left_out(report_of, monkeypatch):
    compute = Loss.in_detail

    def too_large_with_adam(loss, *arguments):
        if not loss.has_force_vectors:
            raise torch.OutOfMemoryError
        return compute(loss, *arguments)

    monkeypatch.setattr(Loss, "in_detail", too_large_with_adam)
    report = report_of(paths=("fused", "default"), scenarios=("water",))
    assert {row["path"] for row in report["results"]} == {"default"}


def test_bad_settings_are_named(cli):
    with pytest.raises(InputError, match=r"shapes has the unknown name '2m'"):
        BenchConfig(shapes=("2M",))
    for flag in ("--threads", "--steps", "--batch_size", "--water_atoms"):
        assert flag in cli("bench", flag, "1e12", status=2)


def test_the_report_replaces_no_input_and_no_other_file(cli, workspace, report_of):
    labelled = Path("train.xyz").read_bytes()
    for data in ("train.xyz", "."):
        output = cli("bench", "--data_path", data, "--output", "./train.xyz", status=2)
        assert "is one of the inputs" in output
    Path("bench.json").write_bytes(labelled)
    for _ in range(2):
        report_of(paths=("plain",), precisions=("fp32",), scenarios=("molecules",))
    assert [path.read_bytes() for path in Path().glob("bench.old-*.json")] == [labelled]


def test_the_counter_skips_views_and_sees_waits():
    values = torch.ones(4)
    with OperationCounter() as counter:
        values.view(2, 2).t().sum().item()
        values[values > 0]
    assert (counter.operations, counter.synchronisations) == (4, 2)


def test_peak_memory_forgets_earlier_work():
    torch.ones(75_000_000)
    if not Device().restart_peak():
        pytest.skip("this system cannot restart a process's peak memory")
    before = Device().peak_memory()
    torch.ones(25_000_000)
    assert Device().peak_memory() - before == pytest.approx(1e8, rel=0.2)


def test_the_floor_counts_the_per_edge_weights():
    shape = ModelShape()
    model = models.random_model("1M")
    per_edge = ("edge_encoder", "three_body_weight", "_update.")
    weights = [
        values.numel()
        for name, values in model.named_parameters()
        if any(part in name for part in per_edge) and "bias" not in name
    ]
    assert operations_per_edge(shape, "train") == 2 * 6 * sum(weights)
