"""Whether a model still repels when two atoms of its data are pushed together.

Training data has no very short distances, so nothing holds the energy up there. Where it falls
instead (a hole), hot dynamics can end with atoms on top of each other.
"""

import contextlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols, covalent_radii

from mpi_train.data.dataset import Dataset, Subset, dataset_from_frames
from mpi_train.data.neighbours import find_edges
from mpi_train.errors import InputError
from mpi_train.inference.evaluator import Predicted
from mpi_train.parallel.group import Group
from mpi_train.records import Floats, Frame, Integers
from mpi_train.tables import Row

Predict = Callable[[Subset], Predicted]  # collective; only the root's result is used

MOST_FRAMES, MOST_EDGES = 64, 500_000  # that are searched for close pairs
MOST_PAIRS = 15  # of elements: all those of five
POINTS = 12  # of a scan
# Parts of the sum of the covalent radii. A pair closer than the first is already on the wall.
CLOSEST_START, END = 0.7, 0.3
SHORTEST_END = 0.25  # Å, where real H2 has risen by over 10 eV
LOWEST_SAFE_BARRIER = 5.0  # eV, about 20 kT at 3000 K


class ClosePair(NamedTuple):
    relative_distance: float  # over the sum of the covalent radii
    row: int  # of the dataset
    centre: int  # an atom of that frame
    edge: int  # of that frame, from `centre` to the other atom


def check_holes(
    group: Group,
    train: Subset,
    cutoff: float,
    predict: Predict,
    predict_start: Predict | None = None,
) -> Row | None:
    """Scans for holes within `cutoff` Å. The root gets plain values for the report. Collective."""
    pairs = group.each(lambda: _closest_pairs(train))
    scans = group.each(lambda: [_scan(train.dataset, pair, cutoff) for pair in pairs[:MOST_PAIRS]])
    scans = [scan for scan in scans if len(scan) > POINTS // 2]
    if not scans:
        return None
    frames = group.each(lambda: Subset.whole(dataset_from_frames(list(chain(*scans)), cutoff)))
    energies = {"model": predict(frames).energy}
    if predict_start is not None:
        energies["start"] = predict_start(frames).energy
    return group.on_root(
        lambda: {"pairs_in_data": len(pairs), "pairs": list(_described(scans, energies))}
    )


def hole_warning(holes: Row | None) -> str | None:
    """For the log and the summary, from the result of `check_holes`."""
    places = []
    for pair in holes["pairs"] if holes else ():
        if pair["model"]["has_hole"]:
            place = f"{pair['elements']}: {_hole_in_words(pair['model'])}."
            if "start" in pair:
                has_hole = pair["start"]["has_hole"]
                place += f" The starting model has {'a hole there too' if has_hole else 'none'}."
            places.append(f"\n  {place}")
    if not places:
        return None
    return (
        "The model has a hole: it does not keep these atoms apart when they are pushed together, "
        "so they may collapse onto each other in hot dynamics. Add frames with shorter distances, "
        f"from compressed cells or hotter dynamics, to the training data.{''.join(places)}"
    )


def _hole_in_words(wall: Row) -> str:
    rise = f"{wall['barrier']:.1f} eV, at {wall['repels_down_to']:.2f} Å"
    if wall["barrier"] < LOWEST_SAFE_BARRIER:
        return f"the energy rises by only {rise}, where {LOWEST_SAFE_BARRIER:g} eV is safe"
    return f"the energy rises by {rise}, but closer in it falls far below its first value"


def _closest_pairs(train: Subset) -> list[ClosePair]:
    """One for each pair of elements in a sample of the frames, the closest first."""
    data = train.dataset
    rows = np.random.RandomState(0).permutation(train.rows)[:MOST_FRAMES]
    rows = rows[: 1 + np.searchsorted(np.cumsum(data.edge_count[rows]), MOST_EDGES)]
    closest: dict[int, ClosePair] = {}
    for row in rows.tolist():
        frame = data.select(np.array([row]))
        centre = np.repeat(np.arange(len(frame.numbers)), frame.degree)
        vectors = frame.positions[frame.neighbour] + frame.shift @ frame.cell[0]
        distances = np.linalg.norm(vectors - frame.positions[centre], axis=1)
        elements = np.sort(frame.numbers[np.stack([centre, frame.neighbour])], axis=0).astype(int)
        relative = distances / covalent_radii[elements].sum(axis=0)
        edges = np.argsort(relative, kind="stable")
        edges = edges[relative[edges] >= CLOSEST_START]
        kinds = elements[0] * len(chemical_symbols) + elements[1]
        for edge in edges[np.unique(kinds[edges], return_index=True)[1]].tolist():
            pair = ClosePair(float(relative[edge]), row, int(centre[edge]), edge)
            closest[kinds[edge]] = min(pair, closest.get(kinds[edge], pair))
    return sorted(closest.values())


def _surroundings(data: Dataset, pair: ClosePair) -> tuple[Integers, Floats]:
    """Numbers and positions of the pair and its neighbours, so that a large frame costs no more."""
    frame = data.select(np.array([pair.row]))
    centre = np.repeat(np.arange(len(frame.numbers)), frame.degree)
    images = np.column_stack([frame.neighbour, frame.shift])  # [edges, 4]: an atom and its shift
    first, second = np.array([pair.centre, 0, 0, 0]), images[pair.edge]
    around_second = images[centre == second[0]] + [0, *second[1:]]
    listed = np.vstack([first, second, images[centre == first[0]], around_second])
    kept = listed[np.sort(np.unique(listed, axis=0, return_index=True)[1])]
    return frame.numbers[kept[:, 0]], frame.positions[kept[:, 0]] + kept[:, 1:] @ frame.cell[0]


def _scan(data: Dataset, pair: ClosePair, cutoff: float) -> list[Frame]:
    """The pair, as atoms 0 and 1, among its neighbours at shorter and shorter distances."""
    numbers, positions = _surroundings(data, pair)
    middle, first = positions[:2].mean(axis=0), np.linalg.norm(positions[1] - positions[0])
    last = max(END * covalent_radii[numbers[:2]].sum(), SHORTEST_END)
    scan = []
    for factor in np.geomspace(1, last / first, POINTS):
        pushed = np.vstack([middle + factor * (positions[:2] - middle), positions[2:]])
        frame = Frame(numbers, pushed, np.zeros((3, 3)), np.zeros(3, bool), data.origin(pair.row))
        with contextlib.suppress(InputError):  # one of them has run into a third atom
            find_edges(frame, cutoff)
            scan.append(frame)
    return scan


def _described(scans: list[list[Frame]], energies: dict[str, Floats]) -> Iterator[Row]:
    end = 0
    for frames in scans:
        start, end = end, end + len(frames)
        distances = np.array([np.linalg.norm(f.positions[1] - f.positions[0]) for f in frames])
        yield {
            "elements": "–".join(chemical_symbols[z] for z in sorted(frames[0].numbers[:2])),
            "file": frames[0].origin.path,
            "frame": frames[0].origin.frame,
            "distances": distances.round(4).tolist(),
        } | {name: _wall(distances, own[start:end]) for name, own in energies.items()}


def _wall(distances: Floats, energies: Floats) -> Row:
    """In Å and eV. A shallow well on the way may be a real bond, so only a deep one ends it."""
    with np.errstate(invalid="ignore"):
        rise = energies - energies[0]
    has_fallen = ~np.isfinite(rise) | (rise < -LOWEST_SAFE_BARRIER)
    wall = np.where(np.logical_or.accumulate(has_fallen), 0, rise)
    top = int(wall.argmax())
    return {
        "energies": [round(value, 4) if np.isfinite(value) else None for value in rise.tolist()],
        "barrier": float(wall[top]),
        "repels_down_to": float(distances[top]),
        "has_hole": bool(has_fallen.any() or wall[top] < LOWEST_SAFE_BARRIER),
    }
