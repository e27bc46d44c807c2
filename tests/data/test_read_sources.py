"""Files, folders and globs."""

import pytest

from mpi_train.data.readers import ReadNotes, find_sources
from tests.data.reading import refusal, saved
from tests.data.vasp_samples import outcar_text, vasprun_text

NAMES = [
    *("run_10/OUTCAR.gz", "run_2/OUTCAR", "run_2/vasprun.xml", "run_2/OUTCAR_first", "run_2/INCAR"),
    *("a.xyz", "b[1].EXTXYZ.gz", "c.pkl", "d.cif", "._a.xyz", "README.md", "outcar2xyz.sh"),
]
IN_FOLDER = [
    "a.xyz",
    "b[1].EXTXYZ.gz",
    "run_2/OUTCAR_first",
    "run_2/vasprun.xml",
    "run_10/OUTCAR.gz",
]


@pytest.fixture
def folder(tmp_path):
    for name in NAMES:
        saved(tmp_path, "</modeling>" if name.endswith(".xml") else "", name)
    return tmp_path


def found(folder, *patterns):
    notes = ReadNotes()
    sources = find_sources([str(folder / pattern) for pattern in patterns], notes)
    return [str(source.relative_to(folder)) for source in sources], " ".join(
        notes.warnings + notes.remarks
    )


@pytest.mark.parametrize("pattern", ["", "*", "**"])
def test_a_folder_gives_its_data_in_order_and_names_what_it_passes_over(folder, pattern):
    sources, warnings = found(folder, pattern)
    assert sources == IN_FOLDER
    for name in ("c.pkl", "d.cif", "run_2/OUTCAR:"):
        assert name in warnings
    assert "README" not in warnings


def test_a_file_is_read_once_however_it_is_reached(folder):
    (folder / "link.xyz").symlink_to(folder / "a.xyz")
    (folder / "run_2" / "up").symlink_to(folder)
    assert found(folder, "a.xyz", "run_2/../a.xyz", "a*", "")[0] == IN_FOLDER


def test_what_is_named_is_read(folder):
    names = ["c.pkl", "b[1].EXTXYZ.gz", "run_2/OUTCAR", "run_2/vasprun.xml"]
    assert found(folder, *names, "*.cif") == ([*names, "d.cif"], "")


def test_a_glob_gives_a_pickle(folder):
    assert found(folder, "c*")[0] == ["c.pkl"]


def test_nothing_found_is_refused(folder):
    (folder / "empty").mkdir()
    assert "no data found" in refusal(folder / "empty")
    assert "no such file" in refusal(folder / "a.xyz", folder / "b.xyz")
    assert "no such file" in refusal("")
    (folder / "gone.xyz").symlink_to(folder / "nowhere")
    assert "broken link" in refusal(folder)


@pytest.mark.parametrize(
    ("xml", "expected"),
    [
        (vasprun_text(), "vasprun.xml"),
        (vasprun_text(iterations=(2,)), "OUTCAR"),
        (vasprun_text().replace('name="stress"', 'name="other"'), "OUTCAR"),
        (vasprun_text()[:-20], "OUTCAR"),
        ("", "OUTCAR"),
    ],
    ids=["same", "fewer steps", "no stress", "cut off", "empty"],
)
def test_an_outcar_gives_way_only_to_an_xml_that_has_all_of_it(tmp_path, xml, expected):
    saved(tmp_path, outcar_text(), "run/OUTCAR")
    saved(tmp_path, xml, "run/vasprun.xml")
    sources, warnings = found(tmp_path, "run")
    assert sources == [f"run/{expected}"] and "Passed over" in warnings
