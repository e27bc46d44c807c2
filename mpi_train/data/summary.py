"""What a data set holds, for the log."""

from collections.abc import Iterable, Sequence

import numpy as np
from ase.data import chemical_symbols

from mpi_train.config.accept import Doubts
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.data.readers import ReadNotes
from mpi_train.records import GPA_PER_EV_A3, LABELS, Floats, Origin

MOST_LISTED = 20


def symbols(numbers: Iterable[int]) -> str:
    return " ".join(chemical_symbols[number] for number in numbers)


def name_frames(origins: Sequence[Origin]) -> str:
    """The first few. The log's file gets the rest."""
    for origin in origins[MOST_LISTED:]:
        logger.debug(f"The next message is also about {origin}")
    rest = f"; and {len(origins) - MOST_LISTED:,} more" if len(origins) > MOST_LISTED else ""
    return "; ".join(map(str, origins[:MOST_LISTED])) + rest


def describe(title: str, subset: Subset, notes: ReadNotes | None = None) -> str:
    data, rows = subset
    atoms, periodic = data.atom_count[rows], data.pbc[rows].any(axis=1).sum()
    lines = [
        f"{title}: {len(rows):,} frames ({periodic:,} periodic), {atoms.sum():,} atoms "
        f"({atoms.min():,} to {atoms.max():,} a frame), {data.edge_count[rows].sum():,} edges",
        f"elements: {symbols(subset.elements())}",
    ]
    for kind, label in enumerate(LABELS):
        labelled = subset.having(label)
        line = f"{label}: {len(labelled):,} frames"
        if len(labelled):
            line += f", {_range(subset, label)}"
            keys = notes.label_keys.get(label, {}) if notes else {}
            if len(keys) > 1:
                line += "; the files have " + ", ".join(f"{key} ({n:,})" for key, n in keys.items())
            elif keys:
                line += f"; read from {next(iter(keys))}"
            weights = data.weights[labelled, kind]
            if (weights != 1).any():
                line += f"; weights {weights.min():g} to {weights.max():g}"
        lines.append(line)
    _, first, occurrences = np.unique(data.fingerprint[rows], return_index=True, return_counts=True)
    if len(first) < len(rows):
        example = data.origin(rows[first[occurrences > 1].min()])
        lines.append(f"duplicates: {len(rows) - len(first):,} frames repeat another, as {example}")
    for remark, is_about in data.remarked().items():
        if len(own := rows[is_about[rows]]):
            logger.debug(f"{title}: in {len(own):,} frames, as {data.origin(own[0])}: {remark}")
    return "\n  ".join(lines)


def report_notes(notes: ReadNotes, doubts: Doubts) -> None:
    for remark in notes.remarks:
        logger.info(remark)
    for warning in notes.warnings:
        doubts.warn(warning)
    reasons = list(notes.left_out.items())
    for reason, count in reasons[:MOST_LISTED]:
        doubts.warn(f"Left out ({count:,}): {reason}")
    for reason, count in reasons[MOST_LISTED:]:
        logger.debug(f"Left out ({count:,}): {reason}")
    if len(reasons) > MOST_LISTED:
        rest = sum(count for _, count in reasons[MOST_LISTED:])
        doubts.warn(f"Left out: {rest:,} more. A training run lists them all in train.log.")


def report_overlap(train: Subset, other: Subset, name: str, doubts: Doubts) -> None:
    """What makes the errors on `other` look better, or worse, than they are."""
    is_known = np.isin(other.dataset.fingerprint[other.rows], train.dataset.fingerprint[train.rows])
    if is_known.any():
        doubts.warn(
            f"{is_known.sum():,} of {len(is_known):,} {name} frames are in the training data too, "
            f"as {other.dataset.origin(other.rows[is_known][0])}. They flatter the {name} errors."
        )
    unseen = np.setdiff1d(other.elements(), train.elements())
    if len(unseen):
        doubts.warn(f"The {name} data has {symbols(unseen)}, which the training data lacks.")


def _range(subset: Subset, label: str) -> str:
    data, rows = subset.dataset, subset.having(label)
    values: Floats
    if label == "energy":
        values, unit = data.energy[rows] / data.atom_count[rows], "eV/atom"
    elif label == "stress":
        values, unit = data.stress[rows] * GPA_PER_EV_A3, "GPa"
    else:  # by frame first, so that the memory-mapped column is never copied
        components, starts = data.forces.reshape(-1), 3 * data.atom_start[:-1]
        ends = [extreme.reduceat(components, starts)[rows] for extreme in (np.minimum, np.maximum)]
        values, unit = np.array(ends), "eV/Å"
    return f"{values.min():.5g} to {values.max():.5g} {unit}"
