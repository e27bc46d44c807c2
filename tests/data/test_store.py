import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

from mpi_train.config.reading import ReadOptions
from mpi_train.data import distributed_read as rounds
from mpi_train.data import loading, store
from mpi_train.data.dataset import COLUMNS, dataset_from_frames
from mpi_train.data.readers import ReadNotes, read_frames
from mpi_train.errors import InputError, RunError
from mpi_train.parallel.group import Group
from mpi_train.parallel.world import World
from tests import jobs, sabotage


@pytest.fixture
def load(workspace, monkeypatch):
    """Returns the data set, and whether the files were parsed for it."""
    monkeypatch.setattr(rounds, "ATOMS_PER_RANK", 10)
    parsed = []
    monkeypatch.setattr(
        loading, "read_frames", lambda *a, **k: (parsed.append(1), read_frames(*a, **k))[1]
    )

    def run(cutoff=5.0, cache="cache", **options):
        parsed.clear()
        graphs = rounds.GraphBuilder(cutoff, 94, True, False)
        loader = loading.DataLoader(World(MPI.COMM_SELF), ReadOptions(**options), graphs, cache)
        return loader.load(["train.xyz", "test.xyz"]).dataset, bool(parsed)

    return run


def assert_as_in_the_files(dataset):
    frames = list(read_frames([Path("train.xyz"), Path("test.xyz")], ReadOptions(), ReadNotes()))
    expected = dataset_from_frames(frames, 5.0)
    for name in set(COLUMNS) - {"place", "config_type", "remarks"}:
        np.testing.assert_array_equal(getattr(dataset, name), getattr(expected, name))
    assert [dataset.origin(row) for row in range(len(dataset))] == [f.origin for f in frames]


@pytest.mark.parametrize("largest_copy", [0, store.LARGEST_COPY])
def test_files_are_parsed_once_into_columns(load, monkeypatch, largest_copy):
    monkeypatch.setattr(store, "LARGEST_COPY", largest_copy)
    assert load()[1]
    dataset, was_parsed = load()
    assert (
        not was_parsed
        and not dataset.neighbour.flags.owndata
        and not dataset.forces.flags.writeable
    )
    assert_as_in_the_files(dataset)


def test_other_content_or_settings_get_another_store(load):
    load()
    assert load(cutoff=4.0)[1] and load(stress_unit="GPa")[1]
    path = Path("test.xyz")
    before = path.stat()
    path.write_text(path.read_text().replace("Cu", "Ag", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # same size, same time
    assert 47 in load()[0].numbers


@pytest.mark.parametrize("is_put_back", [False, True])
def test_a_file_that_changes_during_the_read_is_not_stored(load, monkeypatch, is_put_back):
    path, kept = Path("test.xyz"), Path("kept.xyz")

    def read_another_file(*arguments, **options):
        path.rename(kept)
        path.write_text(kept.read_text().replace("Cu", "Ag", 1))
        yield from read_frames(*arguments, **options)
        if is_put_back:
            kept.replace(path)

    with monkeypatch.context() as patch:
        patch.setattr(loading, "read_frames", read_another_file)
        with pytest.raises(InputError, match=r"test\.xyz changed while it was being read"):
            load()
    assert not list(Path("cache").iterdir())


def test_a_store_that_is_cut_short_in_use_does_not_kill_the_process(load, monkeypatch):
    copied = load()[0]
    monkeypatch.setattr(store, "LARGEST_COPY", 1000)
    mapped = load()[0]
    for path in Path("cache").glob("*/*"):
        os.truncate(path, 0)
    assert_as_in_the_files(copied)
    with pytest.raises(RunError, match="cut short"):
        mapped.select(np.arange(len(mapped)))


@pytest.mark.parametrize("damage", ["bit", "cut", "gone", "manifest", "format"])
def test_a_damaged_store_is_built_again(load, damage):
    load()
    (folder,) = Path("cache").iterdir()
    forces, manifest = folder / "forces", folder / store.MANIFEST
    if damage == "bit":
        forces.write_bytes(b"\x01" + forces.read_bytes()[1:])
    elif damage == "cut":
        os.truncate(forces, 16)
    elif damage == "gone":
        forces.unlink()
    elif damage == "manifest":
        manifest.write_text(manifest.read_text().replace("test.xyz", "best.xyz"))
    else:
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    dataset, was_parsed = load()
    assert was_parsed and not load()[1]
    assert_as_in_the_files(dataset)


def test_a_failed_read_leaves_nothing_and_the_data_folder_is_never_written(load, workspace):
    with Path("test.xyz").open("a") as stream:
        stream.write("1\nenergy=nan\nH 0 0 0\n")
    with pytest.raises(RunError, match=r"test.xyz, line \d+, frame 5"):
        load()
    assert sorted(path.name for path in workspace.rglob("*")) == ["cache", "test.xyz", "train.xyz"]


def test_only_our_own_long_unused_stores_are_removed(load):
    load()
    (old,) = Path("cache").iterdir()
    foreign = Path(shutil.copytree(old, "cache/store-of-mine"))
    (foreign / "thesis.tex").touch()
    for folder in (old, foreign):
        os.utime(folder, (0, 0))
    load(cutoff=4.0)
    assert not old.exists() and foreign.exists()


def test_a_cache_that_cannot_be_written_names_the_flag(load):
    with pytest.raises(RunError, match="--cache_path"):
        load(cache="train.xyz/cache")


def test_long_arrays_cross_in_pieces(monkeypatch):
    calls = []

    class Recording(MPI.Intracomm):
        def Bcast(self, piece, root):
            calls.append(len(piece))

    monkeypatch.setattr("mpi_train.parallel.group.PIECE_BYTES", 100)
    Group(Recording(MPI.COMM_SELF)).broadcast_array(np.zeros((10, 3)))
    assert calls == [100, 100, 40]


def test_a_host_with_a_disk_of_its_own_is_sent_the_store_once(reference, workspace):
    elsewhere = {"XDG_CACHE_HOME": str(workspace / "other disk")}
    plan = sabotage.options(rank=2, environment=elsewhere, ranks_per_host=2)
    arguments = [*jobs.EXACT, "--epochs", 3]
    assert jobs.run(workspace, arguments, ranks=3, **plan).count("Sending") == 2  # train and test
    jobs.assert_same_run("results", reference / "results")
    assert "Sending" not in jobs.run(workspace, arguments, ranks=3, **plan)
