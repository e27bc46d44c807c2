"""Shared by the tests of the readers."""

from pathlib import Path

import numpy as np
import pytest

from mpi_train.config.reading import ReadOptions
from mpi_train.data.readers import Needs, ReadNotes, find_sources, read_frames
from mpi_train.errors import InputError

ROOT = Path(__file__).resolve().parents[2]


CELL = 'Lattice="4 0 0 0 5 0 0 0 10"'  # 200 Å³
COLUMNS = "Properties=species:S:1:pos:R:3:forces:R:3"
ATOMS = "O 0 0 0 0.5 0 0\nH 0 0 1 -0.5 0 0\n"
FORCES = [[0.5, 0, 0], [-0.5, 0, 0]]


def frame_text(keys="energy=-1.5", atoms=ATOMS, columns=COLUMNS, cell=CELL):
    return f"{len(atoms.splitlines())}\n{cell} {keys} {columns}\n{atoms}"


def read(*paths, keep_extras=False, needs=Needs(), **options):  # noqa: B008
    """The frames and the notes."""
    notes = ReadNotes()
    sources = find_sources([str(path) for path in paths], notes)
    frames = read_frames(
        sources, ReadOptions(**options), notes, keep_extras=keep_extras, needs=needs
    )
    return list(frames), notes


def read_to_predict(*paths, accept=(), **options):
    return read(*paths, keep_extras=True, needs=Needs((), accept), **options)


def doubt(name, *paths, **options):
    """The cause and the mend of the one doubt that training would refuse."""
    doubts = read(*paths, **options)[1].doubts
    assert list(doubts) == [name]
    return " ".join(doubts[name])


def saved(folder, content, name="data.xyz"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def refusal(*paths, **options):
    with pytest.raises(InputError) as caught:
        read(*paths, **options)
    return str(caught.value)


def assert_same_frame(found, expected, tolerance=1e-9):
    assert found.numbers.tolist() == expected.numbers.tolist()
    assert found.pbc.tolist() == expected.pbc.tolist()
    for name in ("positions", "cell", "energy", "forces", "stress", "weights"):
        value, wanted = getattr(found, name), getattr(expected, name)
        assert (value is None) == (wanted is None), name
        if wanted is not None:
            assert np.shape(value) == np.shape(wanted), name
            assert np.abs(np.subtract(value, wanted)).max() <= tolerance, name
