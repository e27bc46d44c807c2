"""CP2K, ABACUS, ML_AB, MTP, JSON, DeePMD's other forms, and what a folder gives of them."""

import json
import sys

import ase.io
import numpy as np
import pytest
from ase.units import Bohr

from mpi_train.data.readers import files_of
from tests.data import format_samples as samples
from tests.data.reading import assert_same_frame, doubt, read, read_to_predict, refusal, saved

FRAMES = samples.random_crystals(0, 3)
TYPES = {"type_map": ("Cu", "Au")}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("name", samples.FORMATS)
def test_each_format_reads_back_by_name_and_from_its_folder(tmp_path, name):
    path = samples.FORMATS[name](FRAMES, tmp_path)
    for source in (path, tmp_path, tmp_path / "*"):
        found, notes = read(source, **TYPES)
        assert not (notes.left_out or notes.warnings or notes.doubts)
        for one, expected in zip(found, FRAMES, strict=True):
            assert_same_frame(one, expected, tolerance=1e-6)


@pytest.mark.parametrize("name", ["CP2K trajectory", "ABACUS", "DeePMD raw"])
def test_every_file_of_a_run_decides_its_store(tmp_path, name):
    source = samples.FORMATS[name](FRAMES, tmp_path)
    assert set(files_of(source)) == {path for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [
        ("aselmdb", "ase_db_backends", "ase-db-backends"),
        ("DeePMD HDF5", "h5py", "h5py"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, module, package):
    path = samples.FORMATS[name](FRAMES, tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install {package}" in refusal(path, skip_bad_frames=True)


@pytest.mark.parametrize("name", ["ML_AB", "MTP", "MatPES", "MPtrj", "CP2K trajectory"])
def test_a_cut_off_file_is_refused(tmp_path, name):
    path = samples.FORMATS[name](FRAMES, tmp_path)
    path.write_bytes(path.read_bytes()[:-90])
    assert "cut off" in refusal(path, **TYPES)
    assert len(read(path, skip_bad_frames=True, **TYPES)[0]) == 2


def test_mtp_needs_its_elements(tmp_path):
    assert "--type_map" in refusal(samples.write_mtp(FRAMES, tmp_path), skip_bad_frames=True)


def test_json_lines_across_many_blocks(tmp_path):
    frames = samples.random_crystals(1, 600)
    text = "".join(json.dumps(samples.matpes_record(frame)) + "\n" for frame in frames)
    found, _ = read(saved(tmp_path, text, "a.jsonl"))
    assert [frame.energy for frame in found] == [frame.energy for frame in frames]


def test_an_unconverged_cp2k_step_is_left_out(tmp_path):
    path = samples.write_cp2k_trajectory(FRAMES, tmp_path)
    edit(tmp_path / "run.out", "*** SCF run converged", "*** WARNING :: SCF run NOT converged")
    frames, notes = read(path)
    assert [frame.has_labels for frame in frames] == [False, True, True]
    assert "did not converge" in next(iter(notes.left_out))


def test_where_a_cp2k_trajectory_gets_its_cell(tmp_path):
    path = samples.write_cp2k_trajectory(FRAMES, tmp_path)
    (tmp_path / "run-1.cell").unlink()
    assert read(path)[0][2].cell.tolist() == FRAMES[0].cell.tolist()
    edit(tmp_path / "run.out", " FUNCTIONAL", " MD_PAR| Ensemble type NPT_I\n FUNCTIONAL")
    assert "cell at step 1 is not known" in refusal(path)
    (tmp_path / "run.out").unlink()
    assert "CP2K" in doubt("periodicity", path)
    (first, *_), notes = read_to_predict(tmp_path)
    assert not notes.doubts and first.energy == pytest.approx(FRAMES[0].energy)
    saved(tmp_path, "&CELL\n ABC [nm] 0.4 0.5 0.6 ! box\n PERIODIC XY\n&END CELL\n", "run.inp")
    first = read(path)[0][0]
    assert (np.diag(first.cell).tolist(), first.pbc.tolist()) == ([4, 5, 6], [True, True, False])


@pytest.mark.parametrize("words", ["MD| Cell lengths [bohr]", "CELL LNTHS[bohr]   ="])
def test_cp2k_prints_enough_of_an_isotropic_cell_but_not_of_a_flexible_one(tmp_path, words):
    path = samples.write_cp2k_trajectory(FRAMES, tmp_path)
    (tmp_path / "run-1.cell").unlink()
    cells = [scale * FRAMES[0].cell for scale in (1, 1.01, 1.02)]
    output = samples.cp2k_header(FRAMES[0], "MD") + " MD_PAR| Ensemble type NPT_I\n"
    for frame, cell in zip(FRAMES, cells, strict=True):
        lengths = samples.rows(np.linalg.norm(cell, axis=1) / Bohr, words)
        output += f"{samples.cp2k_step(frame)}{lengths} next\n"
    saved(tmp_path, output, "run.out")
    np.testing.assert_allclose([frame.cell for frame in read(path)[0]], cells, atol=1e-8)
    saved(tmp_path, output.replace("next", "MD| Cell angles [deg] 90 90 90"), "run.out")
    assert "cell at step 1 is not known" in refusal(path)


def test_cp2k_forces_of_another_name_are_found_by_their_steps(tmp_path):
    path = samples.write_cp2k_trajectory(FRAMES, tmp_path)
    (tmp_path / "run.out").unlink()
    (tmp_path / "run-frc-1.xyz").rename(tmp_path / "nvt.force-frc-1.xyz")
    for source in (path, tmp_path):
        found = [frame.forces for frame in read(source)[0]]
        np.testing.assert_allclose(found, [frame.forces for frame in FRAMES], atol=1e-6)


def test_a_failed_step_of_a_recent_abacus_is_left_out(tmp_path):
    log = samples.write_abacus(FRAMES, tmp_path)
    edit(log, f"final etot is {FRAMES[1].energy} eV", "!!SCF IS NOT CONVERGED!!")
    frames, notes = read(tmp_path)
    for found, expected in zip(frames, FRAMES[::2], strict=True):
        assert_same_frame(found, expected, tolerance=1e-6)
    assert [("converge" in why, count) for why, count in notes.left_out.items()] == [(True, 1)]


def test_cp2k_forces_are_paired_by_step_and_never_read_as_positions(tmp_path):
    path, forces = samples.write_cp2k_trajectory(FRAMES, tmp_path), tmp_path / "run-frc-1.xyz"
    (tmp_path / "run.out").unlink()
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:6] + lines[12:]))
    np.testing.assert_allclose(read(forces)[0][1].forces, FRAMES[2].forces, atol=1e-6)
    path.unlink()
    assert "CP2K's forces" in refusal(forces)


def test_an_abacus_log_needs_its_run_and_a_band_run_is_left_out(tmp_path):
    log = samples.write_abacus(FRAMES, tmp_path)
    saved(log.parent, " ABACUS v3.8.0\n", "running_nscf.log")
    frames, notes = read(tmp_path)
    assert len(frames) == 3 and "calculation nscf" in next(iter(notes.left_out))
    (tmp_path / "INPUT").unlink()
    assert "INPUT and STRU" in refusal(log)


def test_deepmd_masks_copies_and_hidden_inputs(tmp_path):
    samples.write_deepmd_raw(FRAMES, tmp_path)
    saved(tmp_path, "1 0 1 1\n" * 3, "atom_pref.raw")
    saved(tmp_path, "1\n2\n3\n", "numb_copy.raw")
    saved(tmp_path, "300\n" * 3, "fparam.raw")
    frames, notes = read(tmp_path)
    assert frames[0].masked.tolist() == [False, True, False, False] and not notes.doubts
    assert [frame.weights[0] for frame in frames] == [1, 2, 3]
    saved(tmp_path, "300\n300\n900\n", "fparam.raw")
    assert "frame 2: fparam.raw" in doubt("frame_parameters", tmp_path)
    (tmp_path / "fparam.raw").unlink()
    saved(tmp_path, ("0 0 2 " * 4 + "\n") * 3, "spin.raw")
    assert "spin.raw" in doubt("frame_parameters", tmp_path)


def test_a_folder_gives_what_has_labels_and_refuses_what_it_cannot_read(tmp_path):
    ase.io.write(tmp_path / "a.json", list(map(samples.atoms_of, FRAMES)), parallel=False)
    saved(tmp_path, '{"energy": 1, "forces": 2}', "summary.json")
    saved(tmp_path, "Epoch 1", "train.log")
    frames, notes = read(tmp_path)
    assert len(frames) == 3 and not notes.doubts
    path = saved(tmp_path, "  *  WELCOME TO SIESTA  *\n", "water.out")
    assert "water.out is SIESTA's output" in doubt("unread_files", tmp_path)
    assert "dpdata -i siesta/output" in refusal(path)


@pytest.mark.parametrize("name", ["a.out", "a.log"])
def test_any_output_is_not_taken_for_espresso_or_gaussian(tmp_path, name):
    assert "format is not known" in refusal(saved(tmp_path, "Job started\n", name))
