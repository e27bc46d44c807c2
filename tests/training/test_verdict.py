"""What a finished run says of itself: its verdict, the mark of forgetting, and methods.md."""

import hashlib
import re
from pathlib import Path

import ase.io
import pytest
from ase.build import bulk

from mpi_train import Calculator, InputError
from mpi_train.config.resolved import resolve
from mpi_train.config.train import TrainConfig
from mpi_train.model import record
from mpi_train.model.files import read_model
from mpi_train.model.record import TrainingRecord
from mpi_train.startup.recipe.choice import choose_recipe
from mpi_train.step.progress import Progress
from mpi_train.training.verdict import Evidence, verdict_on
from mpi_train.workflows.learn.exploration import read_for_learning
from tests import jobs
from tests.report.browser import chromium, open_report
from tests.startup.cells import cells, write
from tests.startup.test_recipe import frames_of


def statistics(forces, energy, **groups):
    """In meV/Å and meV/atom. Each group has these errors unless it is given an energy error."""

    def errors(energy):
        return {"count": 10, "mae_f": forces / 1e3, "mae_e": energy / 1e3}

    groups = {name: errors(own) for name, own in groups.items()}
    groups["bulk"] = errors(energy) | {"count": 30}
    return {"frames": 20, "errors": errors(energy), "by_config_type": groups}


def verdict(train=(20, 2), test=(21, 2), worst=0.03, drift=0.02, best_epoch=1, **more):
    """Of a run from errors of 30 meV/Å and 8 meV/atom, and 16 for the slabs."""
    config = TrainConfig(epochs=1, lr=1e-3)
    settings = resolve(config, choose_recipe(config, frames_of(40, 800)), 40)
    row = {"train_loss": 1.0, "train_mae_f": worst, "drift": drift}
    after = {
        "train": statistics(*train, **more.get("trained", {})),
        "test": statistics(*test, **more.get("tested", {})),
    }
    before = dict.fromkeys(after, statistics(30, 8, slab=16))
    progress = Progress(1, [*more.get("earlier", ()), row], best_epoch=best_epoch)
    marked = TrainingRecord().with_drift(drift, [3])
    return verdict_on(Evidence(settings, progress, marked, after, before, None, drift))


@pytest.mark.parametrize(
    ("run", "problems", "words"),
    [
        ({}, [], r"force error fell from 30 to 21 meV/Å \(-30%\)"),
        ({"train": (29, 8), "test": (29, 8), "drift": 1e-3}, ["rate_too_low"], "without --lr"),
        ({"worst": 0.2, "drift": 0.3}, ["rate_too_high", "forgetting"], "from 30 up to 200"),
        (
            {
                "test": (12, 2),
                "worst": 0.2,
                "drift": 0.04,
                "earlier": [{"train_loss": 1.0, "train_mae_f": 0.01}],
            },
            ["rate_too_high"],
            "from 10 up to 200",
        ),
        ({"test": (31, 9)}, ["no_gain"], "rose from 30 to 31"),
        ({"test": (35, 2)}, ["worse_label"], "force error is higher"),
        ({"trained": {"slab": 15}}, ["unfitted_group"], r"slab is not fitted.* 15 meV/atom"),
        ({"trained": {"slab": 7}}, [], "No group"),  # most of its error is gone
        ({"tested": {"slab": 15}}, ["missing_group"], "slab, which the training data lacks"),
        ({"test": (70, 2)}, ["worse_label", "too_little_data"], "20 meV/Å in training, but 70"),
        ({"drift": 0.05}, ["forgetting"], "elements other than Li"),
    ],
)
def test_the_verdict_names_the_problem(run, problems, words):
    found = verdict(**run)
    assert found["problems"] == problems
    assert re.search(words, " ".join([*found["findings"], found["next"]]))


@pytest.fixture
def tuning(pretrained, tmp_path, monkeypatch):
    """Of a model of Ni, Pt and Ag, on nickel in two groups."""
    monkeypatch.chdir(tmp_path)
    frames = cells("Ni4", 12)
    for number, atoms in enumerate(frames):
        atoms.info["config_type"] = "<b>hot</b>" if number % 2 else "cold" if number else "new"
    data = ["--train_data_path", write("train.xyz", frames[4:])]
    return [
        *pretrained[0][:6],
        *data,
        "--test_data_path",
        write("t.xyz", frames[:4]),
        "--epochs",
        2,
    ]


def test_the_log_the_summary_and_the_report_have_one_verdict(cli, tuning, tmp_path):
    output = cli(*tuning, "--lr", 1e-7)
    found = jobs.summary("results")["verdict"]
    assert found["problems"][:2] == ["rate_too_low", "missing_group"]
    assert output.index("Finished.") < output.index(found["next"])
    with chromium() as browser:
        text = open_report(browser, tmp_path / "results")
        legends = browser.execute_script("return figures[0][1].data.map(trace => trace.name)")
        assert not browser.execute_script("return document.querySelectorAll('td b').length")
    assert all(0 < text.index(own) < text.index("RMSE") for own in found["findings"])
    assert "MAE before" in text and legends[:2] == ["&lt;b&gt;hot&lt;/b&gt;", "cold"]

    methods = Path("results/methods.md").read_text("utf-8")
    for path in ("train.xyz", "t.xyz", tuning[1] / "best_model.pth", "results/best_model.pth"):
        assert hashlib.sha256(Path(path).read_bytes()).hexdigest() in methods
    assert "on 8 structures of Ni" in methods and "peak learning rate of 1e-07" in methods
    assert re.findall(r"@\w+\{(\w+)", methods) == re.findall(r"\[@(\w+)", methods) != []


def test_a_model_that_has_forgotten_refuses_other_elements_but_can_learn_them(
    cli, tuning, monkeypatch
):
    flags = [*tuning, "--lr", 1e-3]
    monkeypatch.setattr(record, "DRIFT_LIMIT", 1.0)
    cli(*flags, "--save_path", "within")
    Calculator("within").get_forces(bulk("Pt"))
    drift = read_model(Path("within/best_model.pth")).record.drift
    assert drift == pytest.approx(jobs.summary("within")["drift"]["forces"]) and drift > 0

    monkeypatch.setattr(record, "DRIFT_LIMIT", 0.9 * drift)
    assert "elements other than Ni." in cli(*flags)
    Calculator("results").get_forces(bulk("Ni"))
    for name in ("best_model.pth", "last_model.pth"):
        with pytest.raises(InputError, match=r'has Pt.*forgotten.*accept="unseen_elements"'):
            Calculator(f"results/{name}").get_forces(bulk("Pt"))
    ase.io.write("pt.xyz", cells("Pt4"), parallel=False)
    assert "forgotten" in cli(
        "predict", "--load_model_path", "results", "--data_path", "pt.xyz", status=2
    )
    assert not read_for_learning(Path("results/best_model.pth")).record.has_forgotten

    onward = ["--load_model_path", "results", "--train_data_path", "pt.xyz", "--save_path", "more"]
    cli(*onward, "--epochs", 1, "--lr", 1e-6)
    for element in ("Ni", "Pt"):
        Calculator("more").get_forces(bulk(element))
    with pytest.raises(InputError, match="has Ag"):
        Calculator("more").get_forces(bulk("Ag"))


def test_new_weights_that_have_learned_nothing_have_not_worked(cli, workspace):
    assert "The training has not worked" in cli(*jobs.TINY, "--epochs", 1, "--lr", 1e-9)
