"""report.html, in a browser."""

import json
import re
import textwrap
from pathlib import Path

import ase.io
import pytest

from mpi_train.training import report_refresh as report
from tests import jobs
from tests.report.browser import chromium, open_report

TAGS = "<script>alert(1)</script><b>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


def test_a_finished_run_shows_everything_and_users_text_as_text(browser, cli, workspace):
    frames = ase.io.read("train.xyz", ":", parallel=False)
    for atoms in frames[::2]:
        atoms.info["config_type"] = TAGS
    frames[6].calc.results["forces"][0, 0] += 500  # a bad label
    name = "<script><b>钛.xyz"
    ase.io.write(name, frames, format="extxyz", parallel=False)
    data = ["--train_data_path", name, "--valid_data_path", "test.xyz"]
    cli(*jobs.EXACT, *data, "--epochs", 2, "--save_path", "<i>", "--run_name", "</pre><b>")

    text = open_report(browser, workspace / "<i>")
    best = jobs.summary("<i>")["best"]
    for expected in ("<i> finished", TAGS, f"{1e3 * best['valid_rmse_f']:.3f}", "Au", "torch 2."):
        assert expected in text
    worst_training_frame = text.split("forces, meV/Å: training")[1].strip().splitlines()[1]
    assert worst_training_frame.split("\t")[1:3] == [name, "6"]
    drawn = browser.execute_script(
        "return [...document.querySelectorAll('svg text')].map(t => t.textContent)"
    )
    assert {"predicted stress, GPa", "RMSE of forces, meV/Å", "waiting", "exchange"} <= set(drawn)

    hover = """
        Plotly.Fx.hover(document.querySelector('.plot'), [{curveNumber: 0, pointNumber: 3}]);
        setTimeout(() => arguments[0](document.querySelector('.hovertext').textContent), 200)"""
    assert browser.execute_async_script(hover).startswith(f"{name}, frame 6l")
    assert not browser.execute_script("return document.querySelectorAll('body b, body i').length")


def test_a_stopped_run_has_its_report(browser, cli, workspace):
    cli(*jobs.EXACT, "--epochs", 3, "--max_time", "0.001s", status=75)
    text = open_report(browser, workspace / "results")
    assert "stopped" in text and "Stopped by --max_time" in text and "Learning curves" not in text
    for _ in range(4):
        cli(*jobs.EXACT, "--epochs", 3, "--max_time", "0.001s", status=75)
    text = open_report(browser, workspace / "results")
    assert "Training: 14 frames, model of epoch 1" in text


def test_a_population_shows_its_lineage(browser, cli, workspace):
    cli(*jobs.EXACT, "--epochs", 3, "--population_mode", "pbt", "--pbt_interval", 1)
    assert "model of member" in open_report(browser, workspace / "results")
    rows = [json.loads(line) for line in Path("results/lineage.jsonl").read_text().splitlines()]
    scores = {(row["epoch"], row["member"]): row["score"] for row in rows}
    heir = next(row for row in rows if row["parent"] is not None)
    traces = browser.execute_script(
        "return figures.find(([, f]) => f.layout.yaxis.title.text == 'score')[1].data"
    )
    (link,) = [t for t in traces if t["line"].get("dash") and t["name"] == str(heir["member"])]
    expected = [scores[heir["epoch"], heir["parent"]], scores[heir["epoch"] + 1, heir["member"]]]
    assert link["y"][:2] == pytest.approx(expected)


def test_the_lines_that_end_a_committees_log_load_all_of_it(cli, workspace):
    output = cli(*jobs.EXACT, "--epochs", 1, "--population_mode", "committee", "--population", 2)
    atoms = ase.io.read("test.xyz", 0, parallel=False)
    lines = re.search(r"To use it in ASE:\n((?:  .*\n)+)", output)[1]
    exec(textwrap.dedent(lines), {"atoms": atoms})
    assert atoms.calc.get_property("force_spread", atoms) > 0


def test_the_report_is_there_while_the_run_goes_on(cli, workspace, monkeypatch):
    pages, after_epoch = [], report.ReportRefresh.after_epoch

    def watched(*arguments):
        after_epoch(*arguments)
        pages.append(Path("results/report.html").read_text()[:100_000])

    monkeypatch.setattr(report.ReportRefresh, "after_epoch", watched)
    cli(*jobs.EXACT, "--epochs", 2)
    assert ">running<" in pages[0] and "Validation: 5 frames, model of epoch 1" in pages[0]


def test_a_refresh_waits_until_it_is_affordable(cli, workspace, monkeypatch):
    predicted, predict_set = [], report.predict_set
    monkeypatch.setattr(report, "predict_set", lambda *a: predicted.append(a[2]) or predict_set(*a))
    monkeypatch.setattr(report, "LARGEST_PART", 0)
    cli(*jobs.EXACT, "--epochs", 4)
    assert predicted == ["valid", "valid", "train"]  # a first look, and the end

    predicted.clear()
    monkeypatch.setattr(report, "LARGEST_PART", 1e9)
    cli(*jobs.EXACT, "--epochs", 4, "--overwrite")
    losses = [row["valid_loss"] for row in jobs.history("results")]
    records = sum(loss == min(losses[: index + 1]) for index, loss in enumerate(losses))
    assert predicted == ["valid", "train"] * records


def test_a_report_that_cannot_be_written_costs_one_warning(cli, workspace, monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda *_: 1 / 0)
    assert cli(*jobs.EXACT, "--epochs", 2).count("are not up to date") == 1
    assert jobs.summary("results")["status"] == "finished"
    assert json.loads(Path("results/report.json").read_text())["sets"]["train"]["frames"] == 14


def test_a_fine_tuning_shows_before_and_after_and_its_warnings(browser, cli, workspace):
    cli(*jobs.TINY, "--epochs", 10, "--lr", 0.02, "--save_path", "first")
    harmful = ["--optimizer", "adam", "--lr", 0.1, "--epochs", 1, "--test_data_path", "train.xyz"]
    cli("--load_model_path", "first", *harmful)
    text, summary = open_report(browser, workspace / "results"), jobs.summary("results")
    assert text.index("No epoch has beaten the starting model") < text.index("MAE")
    for name, key in (("validation", "valid_mae_f"), ("test", "test_mae_f")):
        assert f"{name}, before\t{1e3 * summary['start'][key]:.3f}" in text
        assert f"{name}, after" in text
    assert summary["drift"]["message"] in text
