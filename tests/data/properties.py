"""What must hold for any seed. The tests try a few seeds, and tools/stress.py many."""

import random
import shutil

import numpy as np

from mpi_train.data.neighbours import find_edges
from mpi_train.errors import InputError
from tests.data.dialects import file_bytes, file_text, mutated, random_frame
from tests.data.format_samples import FORMATS, random_crystals
from tests.data.reading import assert_same_frame, read, read_to_predict, saved
from tests.data.vasp_samples import outcar_text, vasprun_text

OWN_PARSERS = ("ML_AB", "MTP", "MatPES", "MPtrj", "CP2K output", "CP2K trajectory", "DeePMD raw")


def _sample(seed):
    rng = random.Random(seed)
    frames = [random_frame(rng) for _ in range(rng.randint(1, 4))]
    return rng, frames, file_text(frames, rng)


def dialects_read_back(seed, folder):
    rng, frames, text = _sample(seed)
    found, notes = read(saved(folder, file_bytes(text, rng)), keep_extras=rng.random() < 0.5)
    assert not notes.left_out
    for one, expected in zip(found, frames, strict=True):
        assert_same_frame(one, expected)


def lost_lines_never_change_a_frame(seed, folder):
    """After a cut, or a lost or repeated line, whatever is still read is an original frame."""
    rng, frames, text = _sample(seed)
    lines = text.splitlines(keepends=True)
    row = rng.randrange(len(lines))
    lines[row : rng.choice([row + 1, None])] = [lines[row]] * rng.choice([0, 2])
    found = _sound_frames_or_refusal(saved(folder, "".join(lines)), rng)
    for frame in found:
        (original,) = [
            one for one in frames if np.array_equal(one.positions[0], frame.positions[0])
        ]
        if len(set(map(tuple, frame.positions))) == len(frame.positions):  # else atoms overlap
            assert_same_frame(frame, original)


def damaged_xyz_is_read_or_refused(seed, folder):
    rng, _, text = _sample(seed)
    content = file_bytes(text, rng) if rng.random() < 0.2 else text.encode()
    _damage_and_read(content, "data.xyz", rng, folder)


def damaged_vasp_is_read_or_refused(seed, folder):
    rng = random.Random(seed)
    name, text = rng.choice([("OUTCAR", outcar_text()), ("vasprun.xml", vasprun_text())])
    _damage_and_read(text.encode(), name, rng, folder)


def other_formats_read_back(seed, folder):
    rng = random.Random(seed)
    frames, name = random_crystals(seed, rng.randint(1, 3)), rng.choice(OWN_PARSERS)
    path = FORMATS[name](frames, _empty(folder))
    found, notes = read(path, type_map=("Cu", "Au"))
    assert not (notes.left_out or notes.warnings or notes.doubts)
    for one, expected in zip(found, frames, strict=True):
        assert_same_frame(one, expected, tolerance=1e-5)


def damaged_other_formats_are_read_or_refused(seed, folder):
    rng, folder = random.Random(seed), _empty(folder)
    source = FORMATS[rng.choice(OWN_PARSERS)](random_crystals(seed, 2), folder)
    for _ in range(rng.choice([1, 1, 2, 5])):
        path = rng.choice(sorted(path for path in folder.rglob("*") if path.is_file()))
        path.write_bytes(mutated(path.read_bytes(), rng))
    _sound_frames_or_refusal(source, rng, type_map=("Cu", "Au"))


def _empty(folder):
    shutil.rmtree(folder / "run", ignore_errors=True)
    (folder / "run").mkdir()
    return folder / "run"


def _damage_and_read(content, name, rng, folder):
    for _ in range(rng.choice([1, 1, 2, 5])):
        content = mutated(content, rng)
    _sound_frames_or_refusal(saved(folder, content, name), rng)


def _sound_frames_or_refusal(path, rng, **options):
    reader = rng.choice([read, read, read_to_predict])
    try:
        frames, _ = reader(path, skip_bad_frames=rng.random() < 0.4, **options)
        for frame in frames:
            assert frame.positions.shape == (len(frame.numbers), 3)
            assert frame.forces is None or frame.forces.shape == frame.positions.shape
            assert 1 <= frame.numbers.min() <= frame.numbers.max() <= 118
            assert min(frame.weights) >= 0
            for value in (frame.positions, frame.cell, frame.energy, frame.forces, frame.stress):
                assert value is None or np.isfinite(value).all()
            find_edges(frame, 5.0)
    except InputError as error:
        message = str(error)
        assert message.startswith(str(path)), message
        assert ", frame " in message or path.is_dir(), message
        assert len(message.encode()) < 2000, message  # which also fails if it cannot be printed
        assert "\n" not in message, message
        return []
    return frames


PROPERTIES = [
    dialects_read_back,
    lost_lines_never_change_a_frame,
    damaged_xyz_is_read_or_refused,
    damaged_vasp_is_read_or_refused,
    other_formats_read_back,
    damaged_other_formats_are_read_or_refused,
]
