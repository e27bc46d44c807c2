"""What the report shows of given predictions."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from ase.build import bulk

from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.inference.evaluator import Predicted
from mpi_train.records import Origin
from mpi_train.report.error_statistics import ErrorStatistics
from mpi_train.report.figures import Colouring, parity_plots
from mpi_train.report.page import write_report
from mpi_train.run_folder.folder import RunFolder
from tests.report.browser import chromium, open_report
from tests.report.test_holes import COPPER_DIMER, check, predictor, wall
from tests.structures import frame_of

REFERENCES = np.zeros(95)
REFERENCES[[29, 79]] = -1500, -900  # eV


def statistics_of(files):
    """Copper in the first file, 71 meV/atom too high, and gold in the second, 10 too low."""
    frames = []
    for symbol, file in zip(("Cu", "Au"), files, strict=True):
        atoms = bulk(symbol).repeat((2, 1, 1))
        frames.append(frame_of(atoms, energy=REFERENCES[atoms.numbers].sum() + 0.2))
        frames[-1].origin = Origin(file, 0)
    subset = Subset.whole(dataset_from_frames(frames, 5.0))
    energies = subset.dataset.energy + 2 * np.array([0.071, -0.010])
    statistics = ErrorStatistics(subset.dataset, REFERENCES)
    statistics.add(subset, Predicted(energies, np.zeros((4, 3)), np.zeros((2, 3, 3))))
    return statistics.as_plain_values() | {"model": "epoch 1"}


def test_two_compositions_do_not_hide_their_errors():
    parity, residuals = parity_plots({"train": statistics_of(["a", "b"])}, Colouring("", {}))
    assert parity["data"][0]["x"] == pytest.approx([0.1, 0.1])
    assert parity["data"][0]["y"] == pytest.approx([0.171, 0.09])
    assert residuals["data"][0]["y"] == pytest.approx([71, -10])


def test_total_energies_that_an_older_run_stored_are_not_plotted_as_relative_ones(tmp_path):
    stored = statistics_of(["a", "b"])
    del stored["plots_energy_less_references"], stored["by_file"]
    assert parity_plots({"train": stored}, Colouring("", {})) == []
    (tmp_path / "summary.json").write_text(json.dumps({"status": "running", "hosts": []}))
    write_report(RunFolder(tmp_path), {"sets": {"train": stored}})
    assert "Worst frames" in (tmp_path / "report.html").read_text()


def test_the_page_has_the_test_set_files_holes_and_vector_figures(tmp_path):
    (tmp_path / "summary.json").write_text(json.dumps({"status": "finished", "hosts": []}))
    sets = {"train": statistics_of(["a.xyz", "b.xyz"]), "test": statistics_of(["<b>.xyz", "d.xyz"])}
    holes = check([COPPER_DIMER], predictor(lambda r: -1 / r), predictor(wall))
    write_report(RunFolder(tmp_path), {"sets": sets, "holes": holes})

    with chromium() as browser:
        text = open_report(browser, tmp_path)
        plotted = browser.execute_script("return figures.map(([, f]) => f.data[0].name)")
        # What the browser is asked to download, as text.
        saved = browser.execute_async_script("""
            URL.createObjectURL = blob => (blob.text().then(arguments[0]), "blob:");
            HTMLAnchorElement.prototype.click = () => {};
            document.querySelector("figure > button").click()""")
    assert plotted == ["training"] * 2 + ["test"] * 2 + ["Cu–Cu"]
    assert "<b>.xyz\ttest\t1\t71.000" in text and "b.xyz\ttraining\t1\t10.000" in text
    assert "energy, meV/atom: test" in text
    assert "Cu–Cu\t2.50\t2.50\t0.0 (hole)\t0.79\t62.4" in text
    picture = ElementTree.fromstring(saved)
    assert "predicted E − E₀, eV/atom" in picture.itertext()
    assert picture.findall(".//{*}path") and not picture.findall(".//{*}image")
