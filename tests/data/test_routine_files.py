"""What every run of a DFT code writes is passed over without a warning."""

from tests.data.reading import frame_text, read, saved


def test_only_abacus_own_structure_files_are_routine(tmp_path):
    saved(tmp_path, frame_text())
    for name in ("OUT.ABACUS/STRU.cif", "OUT.ABACUS/STRU_NOW.cif", "time.json", "structure.cif"):
        saved(tmp_path, "{}", name)
    (warning,) = read(tmp_path)[1].warnings
    assert warning.startswith(f"Passed over {tmp_path / 'structure.cif'}:")


def test_the_wave_functions_of_pw_x_are_routine(tmp_path):
    saved(tmp_path, frame_text())
    for name in ("tmp/si.save/wfc1.hdf5", "tmp/si.save/charge-density.hdf5", "set.hdf5"):
        saved(tmp_path, "", name)
    (warning,) = read(tmp_path)[1].warnings
    assert warning.startswith(f"Passed over {tmp_path / 'set.hdf5'}:")
