"""A continued run's frames: the same ones in the same sets, with the labels as read today."""

import copy
import dataclasses

import torch

from mpi_train.config.accept import Doubts
from mpi_train.data.loading import LoadedData
from mpi_train.data.readers import READER_VERSION
from mpi_train.model.potential import Potential
from mpi_train.run_folder.checkpoints import Checkpoint, follow_corrected_labels
from mpi_train.startup.frame_list import FrameList, as_tensors, find_again
from mpi_train.startup.labels.review import Review
from mpi_train.startup.splits import Splits, judge_reading, require_seen_in_held_out, splits_by_use
from mpi_train.startup.starting_model import Calibration

DIFFERS = "The data is read differently than when the run began: {}. The run keeps its split."
CORRECTED = (
    "The run goes on with the labels as they are read now, and its best epoch is chosen afresh. "
    "Where its earlier epochs learned other labels, a new run may give a better model."
)
FINISHED = (
    "Where they differ, the finished run's model learned the old labels. Start a new run, or raise "
    "--epochs to go on with the labels as they are read now."
)


def split_as_before(
    calibration: Calibration, loaded: dict[str, LoadedData], saved: Checkpoint, start: Potential
) -> tuple[Checkpoint, Splits]:
    """Splits the run's own files, and follows any change in their reading. Collective."""
    world, config, review = calibration.world, calibration.config, Review(**saved.identity.review)
    found = {
        name: find_again(FrameList(*stored.numpy()), loaded[name].dataset)
        for name, stored in saved.frames.items()
    }
    for name, own in found.items():
        review = review.renumbered(name, own.rows, loaded[name].dataset)
    is_corrected = bool(review.changes) or any(own.corrected for own in found.values())
    # A finished run stays as it was validated, until it is given more epochs.
    calibrates = is_corrected and not saved.has_reached(config.epochs)
    outcome = f" {CORRECTED if calibrates else FINISHED}"
    changes = [cause + outcome for cause in review.changes]
    for own in found.values():
        changes += [DIFFERS.format(cause) + outcome for cause in own.corrected]
        changes += map(DIFFERS.format, own.passed_over)
    doubts = Doubts((*config.accept, *review.accepted), list(review.accepted))
    doubts.only_warns = is_corrected or review.reader_version != READER_VERSION

    def judge() -> None:
        for warning in changes if calibrates else [*changes, *review.warnings]:
            doubts.warn(warning)
        judge_reading(loaded, config, doubts)

    world.on_root(judge)
    uses = {name: own.use for name, own in found.items()}
    splits = splits_by_use(world, loaded, config, uses, review, doubts)
    if calibrates:
        saved, splits = _calibrated_again(calibration, saved, start, splits, doubts)
    else:
        # The test data may be new.
        world.on_root(lambda: require_seen_in_held_out(splits, start.record, doubts))
        splits = splits.reviewed(splits.review)
    accepted, warnings = world.broadcast((doubts.accepted, doubts.warnings))
    review = dataclasses.replace(
        splits.review,
        unread_sources=review.unread_sources,
        open_options=review.open_options,
        reader_version=review.reader_version,
        accepted=accepted,
        warnings=warnings,
    )
    if calibrates or (changes and not is_corrected):
        identity = saved.identity._replace(review=dataclasses.asdict(review))
        saved = saved._replace(identity=identity, frames=as_tensors(splits.frame_lists))
    return saved, splits._replace(review=review)


def _calibrated_again(
    calibration: Calibration, saved: Checkpoint, start: Potential, splits: Splits, doubts: Doubts
) -> tuple[Checkpoint, Splits]:
    """The outliers, the reference energies and the best epoch followed from the old labels."""
    # Otherwise the energies that it was fitted to would be held, as an earlier round's are.
    unfitted = copy.deepcopy(start)
    unfitted.record = dataclasses.replace(start.record, fitted_compositions=())
    fitted, splits = calibration.starting_model(splits, unfitted, doubts)
    if calibration.config.re_normalize:  # whose shifts go with the scale that was trained with
        fitted.reference_energies = start.reference_energies
    if saved.state is not None:
        shift = torch.from_numpy(fitted.reference_energies - start.reference_energies)
        follow_corrected_labels(saved.state, shift)
    start.reference_energies = fitted.reference_energies
    start.record = dataclasses.replace(
        fitted.record, fitted_compositions=start.record.fitted_compositions
    )
    return saved._replace(start=start.as_checkpoint()), splits
