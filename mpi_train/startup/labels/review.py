"""What a new run decides about its frames. The checkpoint keeps it, for every later start."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpi_train.config.accept import Doubts
from mpi_train.console import logger
from mpi_train.data.dataset import Dataset, Subset
from mpi_train.data.summary import name_frames, symbols
from mpi_train.model.potential import Potential
from mpi_train.records import Flags, Integers
from mpi_train.startup.labels.offsets import Errors, fit_offsets, groups_of, shifted_energies
from mpi_train.startup.labels.outliers import (
    FAR_FROM_A_GENERAL_MODEL,
    FAR_FROM_THE_OTHERS,
    Energies,
    energy_outliers,
    force_weights,
    largest_forces,
    typical_force,
)
from mpi_train.startup.references.compositions import Compositions, fractions_of, is_determined
from mpi_train.startup.references.residuals import Residuals


@dataclasses.dataclass
class Review:
    """Plain JSON values. Rows are listed by the option whose files have them."""

    energy_outliers: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    # Pairs of a row and the factor on its weights.
    large_forces: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    isolated_atoms: list[int] = dataclasses.field(default_factory=list)  # rows to reproduce
    # A group of frames, an atomic number, and the eV per atom that --offset_per_file subtracts.
    offsets: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    also_held_out: list[int] = dataclasses.field(default_factory=list)  # rows of the training files
    # By option, the places among its sources of those that the run began without.
    unread_sources: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    open_options: list[str] = dataclasses.field(default_factory=list)  # that may be given once
    # How the frames may differ from those that the run learned. It has yet to follow that.
    changes: list[str] = dataclasses.field(default_factory=list)
    reader_version: int = 0  # when the run began; 0 where that was not stored
    accepted: list[str] = dataclasses.field(default_factory=list)  # names of --accept that came up
    warnings: list[str] = dataclasses.field(default_factory=list)

    def renumbered(self, option: str, rows: Integers, dataset: Dataset) -> "Review":
        """`rows` has the row in `dataset`, or -1, for each that the option's files had before."""

        found = {old: row for old, row in enumerate(rows.tolist()) if row >= 0}

        def moved(old: list[int]) -> list[int]:
            return [found[row] for row in old if row in found]

        def moved_entries(name: str, new: Integers) -> dict[str, list[Any]]:
            entries = getattr(self, name)
            own = [[int(new[row]), *rest] for row, *rest in entries.get(option, ()) if row in found]
            return entries | {option: own} if option in entries else entries

        changed: dict[str, Any] = {
            "large_forces": moved_entries("large_forces", rows),
            "offsets": moved_entries("offsets", groups_of(dataset)[rows]),
        }
        if old := self.energy_outliers.get(option):
            changed["energy_outliers"] = self.energy_outliers | {option: moved(old)}
        if option == "train_data_path":
            changed["isolated_atoms"] = moved(self.isolated_atoms)
            changed["also_held_out"] = moved(self.also_held_out)
        return dataclasses.replace(self, **changed)

    def applied_to(self, dataset: Dataset, option: str) -> Dataset:
        """The store is shared and read-only, so the columns that change are copied."""
        changed: dict[str, Any] = {}
        if outliers := self.energy_outliers.get(option):
            changed["has_label"] = np.array(dataset.has_label)
            changed["has_label"][outliers, 0] = False
        if offsets := self.offsets.get(option):
            changed["energy"] = shifted_energies(dataset, offsets)
        if pairs := self.large_forces.get(option):
            changed["weights"] = np.array(dataset.weights)
            for row, factor in pairs:
                changed["weights"][row] *= factor
        return dataclasses.replace(dataset, **changed) if changed else dataset


class Judged(NamedTuple):
    """The frames of one option's files."""

    option: str
    frames: Subset
    residuals: Residuals


def energy_errors(judged: Judged) -> Errors:
    data, rows = judged.frames
    is_used = data.has_label[rows, 0] & (data.weights[rows, 0] > 0)
    return Errors(judged.frames, judged.residuals).select(np.flatnonzero(is_used))


def offsets_for(
    sets: list[Judged], size: int, is_general: bool, doubts: Doubts
) -> dict[str, list[Any]]:
    """As a Review has them. `size` is max_z + 1."""
    data = sets[0].frames.dataset
    fitted = fit_offsets(list(map(energy_errors, sets)), size, is_general, doubts)
    for group, offset in fitted[0].items():
        moved = [
            f"{symbols([int(z)])} {-offset[z]:+.3f}" for z in np.flatnonzero(abs(offset) > 5e-4)
        ]
        shift = f"shifted by (eV/atom) {', '.join(moved)}" if moved else "kept as they are"
        logger.info(f"The energies like those of {data.origin(group).path} are {shift}")
    by_option = dict(zip((each.option for each in sets), fitted, strict=False))
    return {
        option: [
            [group, int(z), float(own[z])] for group, own in found.items() for z in own.nonzero()[0]
        ]
        for option, found in by_option.items()
    }


def with_offsets(judged: Judged, offsets: dict[str, list[Any]]) -> Judged:
    (data, rows), residuals = judged.frames, judged.residuals
    shifted = Review(offsets=offsets).applied_to(data, judged.option)
    change = (shifted.energy[rows] - data.energy[rows]) / data.atom_count[rows]
    return Judged(
        judged.option, Subset(shifted, rows), residuals._replace(energy=residuals.energy + change)
    )


def review_frames(sets: list[Judged], start: Potential, is_trained: bool, doubts: Doubts) -> Review:
    """The training frames come first. Residuals are against `start` if it `is_trained`."""
    review = Review()
    options = np.concatenate([np.full(len(each.frames.rows), each.option) for each in sets])
    rows = np.concatenate([each.frames.rows for each in sets])
    datasets = {each.option: each.frames.dataset for each in sets}

    def named(is_chosen: Flags) -> str:
        places = zip(options[is_chosen], rows[is_chosen], strict=True)
        return name_frames([datasets[option].origin(row) for option, row in places])

    largest = np.concatenate([largest_forces(each.frames) for each in sets])
    factors = force_weights(largest, typical_force(sets[0].frames))
    is_large = factors < 1
    if is_large.any() and doubts.should_mend(
        "large_forces",
        f"Forces reach {largest[is_large].max():.0f} eV/Å, far above those of the other frames, in "
        f"{named(is_large)}.",
        "These frames get a small weight. --max_force leaves them out.",
    ):
        for option, row, factor in zip(*_where(is_large, options, rows, factors), strict=True):
            review.large_forces.setdefault(option, []).append([row, factor])

    is_judged = _joined(sets, lambda data: data.has_label[:, 0] & (data.weights[:, 0] > 0))
    is_judged &= ~is_large
    is_outlier = np.zeros(len(rows), bool)
    if is_judged.any():
        is_general = is_trained and start.record.known_elements is None
        far = FAR_FROM_A_GENERAL_MODEL if is_general else FAR_FROM_THE_OTHERS
        is_outlier[is_judged] = energy_outliers(_energies(sets, is_judged, start, is_general), far)
    if is_outlier.any() and doubts.should_mend(
        "energy_outliers",
        f"The energy is far from what the other frames imply in {named(is_outlier)}.",
        "Check those calculations. Their energies are neither trained on nor scored, but their "
        "forces and stresses are.",
    ):
        for option, row in zip(*_where(is_outlier, options, rows), strict=True):
            review.energy_outliers.setdefault(option, []).append(row)
    return review


def _energies(sets: list[Judged], is_judged: Flags, start: Potential, is_general: bool) -> Energies:
    size = len(start.reference_energies)
    compositions = Compositions.joined([Compositions.of(each.frames, size) for each in sets])
    compositions = compositions.select(is_judged)
    is_covered = np.full(len(compositions.counts), is_general)
    if fitted := start.record.fitted_compositions:
        is_covered = is_determined(compositions.fractions, fractions_of(fitted, size))
    residuals = Residuals.joined([each.residuals for each in sets])
    return Energies(
        compositions,
        _joined(sets, lambda data: data.energy / data.atom_count)[is_judged],
        Residuals(residuals.energy[is_judged], residuals.forces[is_judged]),
        _joined(sets, lambda data: data.edge_count / data.atom_count)[is_judged],
        is_covered[compositions.of_frame],
    )


def _joined(sets: list[Judged], column: Callable[[Dataset], NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate([column(each.frames.dataset)[each.frames.rows] for each in sets])


def _where(is_chosen: Flags, *columns: NDArray[Any]) -> list[list[Any]]:
    return [column[is_chosen].tolist() for column in columns]
