"""The labels in use, as the files that `train` and its review are given. On rank 0 alone.

`train` compares files, and --offset_per_file shifts them, so what shares a file matters. Usually
the given labels make one, and the rounds' labels another. Kept apart, each given file and each
round has its own.
"""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from ase import Atoms

from mpi_train.data.readers.levels import SETTINGS_KEY
from mpi_train.files import explaining_write_errors, write_whole
from mpi_train.workflows.learn import folder as files
from mpi_train.workflows.learn.folder import LearnFolder
from mpi_train.workflows.learn.frames import labels_in_use, write_atoms

LONGEST_NAME = 50
OWN_OFFSET = "the part with an energy offset of its own"  # as a stated setting


def write_sides(folder: LearnFolder, number: int, is_apart: bool) -> None:
    """Writes the given labels to round 0's folder, and the rounds' labels to round `number`'s."""
    for owner, numbers in {number: range(1, number + 1), 0: range(1)}.items():
        frames = labels_in_use(folder, numbers)
        for side in files.SIDES:
            for stale in folder.round(owner).glob(f"{side}*.xyz"):
                with explaining_write_errors(stale):
                    stale.unlink()
            chosen = [atoms for atoms in frames if atoms.info["split"] == side]
            for name, own in _by_file(chosen, is_apart).items():
                write_atoms(folder.round(owner) / f"{side}{f'_{name}' * is_apart}.xyz", own)


def write_joined(folder: LearnFolder, numbers: Sequence[int], is_apart: bool) -> None:
    """The labelled.xyz of all rounds. Offsets within a file would not be seen, so it names them."""
    path = folder.path / files.LABELLED
    if is_apart or any(folder.path.glob("rounds/*/train_*.xyz")):  # as `write_sides` names them
        by_file = _by_file(labels_in_use(folder, numbers), is_apart=True)
        for name, frames in by_file.items():
            for atoms in frames:
                atoms.info[SETTINGS_KEY] = {OWN_OFFSET: name} | atoms.info.get(SETTINGS_KEY, {})
        return write_atoms(path, [atoms for frames in by_file.values() for atoms in frames])
    with explaining_write_errors(path):
        joined = b"".join((folder.round(own) / files.LABELLED).read_bytes() for own in numbers)
    write_whole(path, joined)


def sides_on_disk(folder: LearnFolder, number: int) -> dict[str, list[Path]]:
    """The files of `write_sides`, by the option of `train` that takes them."""
    places = [folder.round(owner) for owner in sorted({0, number})]
    return {
        f"{side}_data_path": [path for own in places for path in sorted(own.glob(f"{side}*.xyz"))]
        for side in files.SIDES
    }


def write_for_review(
    folder: LearnFolder, place: Path, new: Sequence[Atoms], is_apart: bool
) -> list[Path]:
    """Writes the labels in use. `new` has its own file, and replaces any of the same folder."""
    renewed = {atoms.info["label_folder"] for atoms in new}
    in_use = labels_in_use(folder, range(folder.rounds_begun() + 1))
    by_file = _by_file((a for a in in_use if a.info.get("label_folder") not in renewed), is_apart)
    by_file |= {"new_labels": list(new)} if new else {}
    shutil.rmtree(place, ignore_errors=True)
    for name, frames in by_file.items():
        write_atoms(place / f"{name}.xyz", frames)
    return [place / f"{name}.xyz" for name in by_file]


def _by_file(frames: Iterable[Atoms], is_apart: bool) -> dict[str, list[Atoms]]:
    by_file, sources = dict[str, list[Atoms]](), dict[str, int]()
    for atoms in frames:
        if "round" in atoms.info:
            name = f"round_{atoms.info['round']}" if is_apart else "earlier_labels"
        elif is_apart:
            source = str(atoms.info["source_file"])
            index = sources.setdefault(source, len(sources))
            name = f"given_{index}_{Path(source).stem[:LONGEST_NAME]}"
        else:
            name = "given_labels"
        by_file.setdefault(name, []).append(atoms)
    return by_file
