"""The user's files: the structures to vary, and the labels that both models are scored on."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms

from mpi_train.config.accept import Doubts
from mpi_train.config.distill import DistillConfig
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.data.distributed_read import GraphBuilder
from mpi_train.data.loading import DataLoader, LoadedData
from mpi_train.data.readers import Needs
from mpi_train.data.summary import describe, report_notes, symbols
from mpi_train.errors import InputError
from mpi_train.inference.committee import find_models
from mpi_train.inference.prediction import NamedModel
from mpi_train.liveness import excused_wait
from mpi_train.model.record import require_seen_elements
from mpi_train.parallel.world import World
from mpi_train.records import Frame, Integers
from mpi_train.session import Session
from mpi_train.startup.earlier_frames import warn_of_corrections
from mpi_train.startup.frame_list import also_held_out
from mpi_train.startup.intake import review_data
from mpi_train.startup.references.compositions import Compositions

FEWEST_ATOMS = 20  # a smaller cell is repeated, so that its atoms can move independently
HELD_OUT_ONE_IN, MOST_HELD_OUT = 10, 200


class Sources:
    """The structures to vary, in a shuffled order without an end. The first have every element."""

    def __init__(self, frames: Subset, seed: int) -> None:
        self._data, order = frames.dataset, np.random.RandomState(seed).permutation(frames.rows)
        numbers = self._data.numbers[self._data.atoms_of(order)]
        first = np.unique(self._data.owners(order)[np.unique(numbers, return_index=True)[1]])
        self._rows = np.concatenate([order[first], np.delete(order, first)])
        self.with_every_element = len(first)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Atoms:
        own = self._data.select(self._rows[[index % len(self)]])
        pbc = own.pbc[0]
        # Moving atoms could reach the faces of a box around a molecule or slab, so it is dropped.
        atoms = Atoms(own.numbers, own.positions, cell=own.cell[0] * pbc[:, None], pbc=pbc)
        return repeated(atoms, FEWEST_ATOMS)


class GivenData(NamedTuple):
    varied: Subset
    labelled: dict[str, Subset]  # those of "train", "valid" and "test" that have labels
    accepted: list[str]  # the names of --accept that came up
    is_read_otherwise: bool  # than when the run began, by today's readers

    @property
    def digest(self) -> str:
        """Of the geometries alone, since the labels have no part in the student."""
        data, rows = self.varied
        return hashlib.sha256(data.fingerprint[rows].tobytes()).hexdigest()

    def draw_held_out(self, seed: int) -> list[int]:
        """Places in `varied`, of frames to judge the student on. None if the user gives such.

        Only a composition and config_type with many frames gives some, so no rare phase is lost.
        """
        if self.labelled.keys() != {"train"}:
            return []
        data, rows = self.varied
        places = np.random.RandomState(seed).permutation(np.flatnonzero(data.has_label[rows, 1]))
        drawn = Subset(data, rows[places])
        compositions = Compositions.of(drawn, int(data.numbers.max()) + 1).of_frame
        seen, held = Counter[tuple[int, int]](), []
        kinds = zip(compositions.tolist(), data.config_type[drawn.rows].tolist(), strict=True)
        for place, kind in zip(places, kinds, strict=True):
            seen[kind] += 1
            if seen[kind] % HELD_OUT_ONE_IN == 0:
                held.append(int(place))
        return sorted(held[:MOST_HELD_OUT])

    def holding_out(self, places: list[int]) -> "GivenData":
        """Those are not varied, and stand in for validation files."""
        data, rows = self.varied
        varied = Subset(data, np.delete(rows, places))
        sets = {"train": varied, "valid": Subset(data, rows[places])}
        sets |= {name: own for name, own in self.labelled.items() if name != "train"}
        return self._replace(varied=varied, labelled=_sets_with_labels(sets))


def repeated(atoms: Atoms, fewest: int) -> Atoms:
    """A supercell along the shortest periodic axes, with at least that many atoms."""
    repeats = np.ones(3, int)
    while atoms.pbc.any() and len(atoms) * repeats.prod() < fewest:
        repeats[np.where(atoms.pbc, atoms.cell.lengths() * repeats, np.inf).argmin()] += 1
    return atoms.repeat(repeats)


def load_given_data(
    world: World,
    config: DistillConfig,
    teachers: Sequence[NamedModel],
    own_output: Path,
    between_rounds: Callable[[], None],
    is_from_0_2: bool,
) -> GivenData:
    """Reads the user's files but for `own_output`, which a data folder may hold. Collective."""
    shapes = [model.shape for _, model in teachers]
    cutoff, max_z = max(own.cutoff for own in shapes), min(own.max_z for own in shapes)
    graphs = GraphBuilder(cutoff, max_z, False, config.skip_bad_frames)
    needs = Needs((), config.accept)
    loader = DataLoader(world, config, graphs, config.cache_path, between_rounds, needs)
    with excused_wait():
        loaded = {
            name: loader.load(patterns, require_keys=False)
            for name in ("train", "valid", "test")
            if (patterns := getattr(config, f"{name}_data_path"))
        }
    doubts = world.from_root(lambda: _judged(loaded, teachers, config, is_from_0_2))
    sets = {
        name: Subset(data.dataset, world.from_root(partial(_usable, data, own_output)))
        for name, data in loaded.items()
    }
    data, rows = sets.pop("train")
    rows = np.setdiff1d(rows, also_held_out(Subset(data, rows), list(sets.values())))
    if config.head:  # the frames of other heads have lost their labels
        rows = _with_labels(Subset(data, rows)).rows
    if not len(rows):
        raise InputError("--train_data_path has no structure to vary, or isolated atoms alone.")
    varied = Subset(data, rows)
    logger.info(describe("Structures to vary", varied))
    for name, own in sets.items():
        _require_a_score(name, own, varied)
    is_read_otherwise = is_from_0_2 and world.from_root(lambda: warn_of_corrections(data))
    labelled = _sets_with_labels({"train": varied} | sets)
    return GivenData(varied, labelled, doubts.accepted, is_read_otherwise)


def reviewed(session: Session, config: DistillConfig, data: GivenData) -> GivenData:
    """Refuses what a fine-tuning of the teacher on those files would refuse. Collective."""
    if not data.labelled:
        return data
    world, (first, rows) = session.world, next(iter(data.labelled.values()))
    fine_tuning = config.for_review(
        world.from_root(lambda: find_models(config.load_model_path)[0]),
        list(data.labelled),
        np.any(first.has_label[rows], axis=0).tolist(),
    )
    session.watchdog.activity = "the review of the labels"
    try:
        device, stop = session.device_for(config), session.stop_if_asked
        intake = review_data(world, device, fine_tuning, stop, needs_labels=False)
    except InputError as error:
        raise InputError(
            f"{error}\nThe student is judged by these labels, so they are checked as in train. Of "
            "its options, distill has --accept and those for reading data."
        ) from None
    return data._replace(accepted=[*data.accepted, *intake.splits.review.accepted])


def frames_of(subset: Subset) -> Iterator[Frame]:
    for row in subset.rows.tolist():
        own, origin = subset.dataset.select(np.array([row])), subset.dataset.origin(row)
        frame = Frame(own.numbers, own.positions, own.cell[0], own.pbc[0], origin)
        has_energy, has_forces, has_stress = own.has_label[0]
        frame.energy = float(own.energy[0]) if has_energy else None
        frame.forces, frame.masked = (own.forces, own.masked) if has_forces else (None, None)
        frame.stress = own.stress[0] if has_stress else None
        yield frame


def _judged(
    loaded: dict[str, LoadedData],
    teachers: Sequence[NamedModel],
    config: DistillConfig,
    is_from_0_2: bool,
) -> Doubts:
    doubts = Doubts(config.accept, only_warns=is_from_0_2)
    for name, data in loaded.items():
        report_notes(data.notes, doubts)
        for doubt, (cause, mend) in data.notes.doubts.items():
            doubts.refuse(doubt, cause, mend)
        elements = Subset.whole(data.dataset).elements()
        for _, model in teachers:
            require_seen_elements(model.record, elements, f"--{name}_data_path", doubts)
    return doubts


def _usable(loaded: LoadedData, own_output: Path) -> Integers:
    data = loaded.dataset
    paths = np.unique(data.place[:, 0]).tolist()
    own = [path for path in paths if Path(data.texts[path]).resolve() == own_output.resolve()]
    is_alone = data.isolated_atom | ((data.atom_count == 1) & (data.edge_count == 0))
    return np.flatnonzero(~is_alone & ~np.isin(data.place[:, 0], own))


def _with_labels(subset: Subset) -> Subset:
    data, rows = subset
    return Subset(data, rows[data.has_label[rows].any(axis=1)])


def _sets_with_labels(sets: dict[str, Subset]) -> dict[str, Subset]:
    labelled = {name: _with_labels(own) for name, own in sets.items()}
    return {name: own for name, own in labelled.items() if len(own.rows)}


def _require_a_score(name: str, held_out: Subset, varied: Subset) -> None:
    if not len(_with_labels(held_out).rows):
        raise InputError(
            f"--{name}_data_path has no labels to score the models on. If they have other names, "
            "give them with --energy_key, --forces_key and --stress_key."
        )
    if len(unseen := np.setdiff1d(held_out.elements(), varied.elements())):
        raise InputError(
            f"--{name}_data_path has {symbols(unseen)}, which the student would never see. Add "
            "such structures to --train_data_path."
        )
