"""Neighbour lists, and the checks of geometry that need them."""

import math

import numpy as np
from vesin import NeighborList

from mpi_train.data import limits
from mpi_train.errors import InputError
from mpi_train.records import Edges, Flags, Floats, Frame, Integers

# A frame that cannot have more edges than this is searched at once. Others are counted first.
_FEW_EDGES = 3_000_000
_REDUCE_BELOW = 1.0  # Å; a thinner cell may be only a skewed choice of lattice vectors
_CHECK_CELL = "Check that the lattice is in Å, a vector a row, and that pbc is as intended."
_CHECK_DENSITY = "Check that positions and lattice are in Å, and that the cutoff is as intended."


class OverlapError(InputError):
    """Two atoms are at nearly the same place."""


def find_edges(frame: Frame, cutoff: float, min_distance: float = limits.MIN_DISTANCE) -> Edges:
    """Every pair of atoms, periodic images included, closer than `cutoff` (Å)."""
    pbc = np.asarray(frame.pbc, dtype=bool)
    positions, box, inverse, to_lattice = _wrapped(frame, pbc)
    heights = _heights(inverse)
    _check_elongation(frame, heights if pbc.all() else _extents(positions, inverse, pbc), cutoff)
    reach = cutoff / heights * pbc  # [3], in lattice vectors
    images = math.prod(2 * math.ceil(cells) + 1 for cells in reach.tolist())
    if len(positions) ** 2 * images > _FEW_EDGES and not _is_sparse(positions @ inverse, reach):
        _check_crowding(frame, positions, box, reach, cutoff)

    search = NeighborList(cutoff=cutoff, full_list=True, sorted=True, n_threads=1)
    # The results are views of `search`'s memory, so only copies of them may be returned.
    pairs, shift, distance = search.compute(positions, box, pbc, "PSd", copy=False)
    degree = np.bincount(pairs[:, 0].astype(np.intp), minlength=len(positions))
    if len(pairs):
        closest = int(distance.argmin())
        if distance[closest] < min_distance:
            raise _overlap(frame, sorted(pairs[closest].tolist()), float(distance[closest]))
        _check_degree(frame, degree, 0, cutoff)
    if to_lattice is not None:
        shift = shift @ to_lattice
        if np.abs(shift).max(initial=0) > np.iinfo(np.int16).max:
            raise _bad_cell(frame, "is too skewed")
    return Edges(
        positions, degree.astype(np.int32), pairs[:, 1].astype(np.int32), shift.astype(np.int16)
    )


def face_distances(frame: Frame) -> tuple[Floats, Floats]:
    """In Å: each wrapped atom's distances [atoms, 3] from three faces, and the periods [3].

    Two atoms are at least as far apart as any of these three differ. The period of an axis that
    has none is infinite.
    """
    pbc = np.asarray(frame.pbc, dtype=bool)
    positions, _, inverse, _ = _wrapped(frame, pbc)
    heights = _heights(inverse)
    return positions @ inverse * heights, np.where(pbc, heights, np.inf)


def _wrapped(frame: Frame, pbc: Flags) -> tuple[Floats, Floats, Floats, Integers | None]:
    """The positions inside the cell of `_search_box`, followed by that function's results."""
    positions = np.asarray(frame.positions, dtype=np.float64)
    if not (np.abs(positions).max(initial=0) <= limits.MAX_MAGNITUDE):
        raise InputError(f"{frame.origin}: a position is not a finite number. Correct it.")
    box, inverse, to_lattice = _search_box(frame, pbc)
    return positions - (np.floor(positions @ inverse) * pbc) @ box, box, inverse, to_lattice


def _search_box(frame: Frame, pbc: Flags) -> tuple[Floats, Floats, Integers | None]:
    """A sound cell of the same lattice, its inverse, and its rows in the frame's own vectors."""
    box = _completed(np.asarray(frame.cell, dtype=np.float64), pbc)
    lengths = np.sqrt((box * box).sum(axis=1))
    if not (lengths.max() <= limits.MAX_MAGNITUDE):
        raise _bad_cell(frame, "is not finite")
    if abs(np.linalg.det(box)) <= 1e-9 * lengths.prod():
        raise _bad_cell(frame, "is flat, yet periodic")
    thin = f"is thinner than the limit of {limits.MIN_CELL_HEIGHT} Å"
    if lengths.min() < limits.MIN_CELL_HEIGHT:
        raise _bad_cell(frame, thin)
    inverse = _inverse(box)
    if _heights(inverse).min() >= _REDUCE_BELOW:
        return box, inverse, None

    from ase.geometry import minkowski_reduce

    try:
        reduced, to_lattice = minkowski_reduce(box, pbc)
    except (RuntimeError, OverflowError):
        raise _bad_cell(frame, "is too skewed") from None
    box = np.array(reduced)
    inverse = _inverse(box)
    if _heights(inverse).min() < limits.MIN_CELL_HEIGHT:
        raise _bad_cell(frame, thin)
    return box, inverse, to_lattice


def _inverse(box: Floats) -> Floats:
    return np.linalg.inv(box).astype(np.float64, copy=False)


def _completed(cell: Floats, pbc: Flags) -> Floats:
    """The periodic vectors, with unit normals for the others, which may be missing or huge."""
    if pbc.all():
        return cell
    if not pbc.any():
        return np.eye(3)
    box = cell.copy()
    box[~pbc] = np.linalg.svd(np.nan_to_num(cell[pbc]))[2][pbc.sum() :]
    return box


def _heights(inverse: Floats) -> Floats:
    """[3], Å between opposite faces of the cell with this inverse."""
    return 1 / np.sqrt((inverse * inverse).sum(axis=0))


def _extents(positions: Floats, inverse: Floats, pbc: Flags) -> Floats:
    """[3], Å: the cell's height where it is periodic, and the atoms' own range elsewhere."""
    return _heights(inverse) * np.where(pbc, 1, np.ptp(positions @ inverse, axis=0))


def _check_elongation(frame: Frame, extents: Floats, cutoff: float) -> None:
    bins = [max(extent // cutoff, 1) for extent in extents.tolist()]
    if math.prod(bins) > limits.MAX_ELONGATION * min(bins) ** 3:
        sizes = " by ".join(f"{extent:.3g}" for extent in extents)
        raise InputError(
            f"{frame.origin}: the structure measures {sizes} Å, which is too elongated to search "
            "for neighbours. Look for a damaged number in its cell or positions, or shorten its "
            "vacuum."
        )


def _is_sparse(fractional: Floats, reach: Floats) -> bool:
    """Whether a quick bound shows that `_check_crowding`, which is slow, would find nothing."""
    if not (reach.all() and reach.max() <= 1 and 27 * len(fractional) <= limits.MAX_IMAGES):
        return False
    # An atom's neighbours all lie in the 27 bins around it.
    bins = np.minimum(1 / reach, 2**20).astype(np.int64)
    places = np.ravel_multi_index(tuple((fractional * bins).astype(np.int64).T), bins, mode="clip")
    most = 27 * int(np.unique(places, return_counts=True)[1].max())
    return most <= limits.MAX_NEIGHBOURS and most * len(fractional) <= limits.MAX_EDGES


def _check_crowding(
    frame: Frame, positions: Floats, box: Floats, reach: Floats, cutoff: float
) -> None:
    """Count the neighbours without listing them, and stop as soon as a limit is passed."""
    from scipy.spatial import KDTree

    crowded = InputError(
        f"{frame.origin}: {len(positions)} atoms are too many for their cell. The limits are"
        f" {limits.MAX_NEIGHBOURS} neighbours an atom within {cutoff:g} Å, and"
        f" {limits.MAX_IMAGES} periodic images. {_CHECK_DENSITY}"
    )
    # Some ball of radius cutoff / 2 holds at least the mean density, and its atoms all pair up.
    ball = math.pi / 6 * cutoff**3
    if reach.all() and len(positions) * ball / abs(np.linalg.det(box)) > limits.MAX_NEIGHBOURS + 1:
        raise crowded
    points = positions @ _inverse(box)  # [atoms and images, 3], fractional
    for axis in np.flatnonzero(reach):
        first = np.ceil(-reach[axis] - points[:, axis])
        copies = (np.floor(1 + reach[axis] - points[:, axis]) - first + 1).astype(np.intp)
        if copies.sum() > limits.MAX_IMAGES:
            raise crowded
        points = np.repeat(points, copies, axis=0)
        starts = np.cumsum(copies) - copies
        points[:, axis] += np.arange(len(points)) + np.repeat(first - starts, copies)
    tree = KDTree(points @ box)
    edges = 0
    for start in range(0, len(positions), 256):
        degree = tree.query_ball_point(positions[start : start + 256], cutoff, return_length=True)
        _check_degree(frame, degree - 1, start, cutoff)
        edges += int((degree - 1).sum())
        if edges > limits.MAX_EDGES:
            raise InputError(
                f"{frame.origin}: more than the limit of {limits.MAX_EDGES} neighbours in one"
                f" frame. {_CHECK_DENSITY}"
            )


def _check_degree(frame: Frame, degree: Integers, first_atom: int, cutoff: float) -> None:
    worst = int(degree.argmax())
    if degree[worst] > limits.MAX_NEIGHBOURS:
        raise InputError(
            f"{frame.origin}: atom {first_atom + worst} has {degree[worst]} neighbours within"
            f" {cutoff:g} Å, and the limit is {limits.MAX_NEIGHBOURS}. {_CHECK_DENSITY}"
        )


def _overlap(frame: Frame, pair: list[int], distance: float) -> InputError:
    direct = np.linalg.norm(frame.positions[pair[0]] - frame.positions[pair[1]])
    how = " through a periodic image" if direct > distance + 1e-6 else ""
    return OverlapError(
        f"{frame.origin}: atoms {pair[0]} and {pair[1]} (counted from 0) overlap{how}. They are"
        f" {distance:.3g} Å apart, and the limit is {limits.MIN_DISTANCE} Å. Remove the repeated"
        " atom."
    )


def _bad_cell(frame: Frame, problem: str) -> InputError:
    lattice = " ".join(f"{value:g}" for value in np.ravel(frame.cell))
    return InputError(f'{frame.origin}: the cell "{lattice}" {problem}. {_CHECK_CELL}')
