"""When a run without --epochs ends.

Its plan always leaves the last quarter to the rate's decay. Where that would begin, the run asks
whether more work still pays. If so, the plan grows by a third.
"""

import math

import numpy as np

from mpi_train.config.resolved import Settings
from mpi_train.console import logger
from mpi_train.optim.schedule import DECAY_PART, epochs_before_decay
from mpi_train.step.progress import Progress
from mpi_train.training.epochs import scoring_loss


def gain_of_doubling(progress: Progress, settings: Settings) -> float:
    """The part of the error that the second half of the comparable epochs has removed.

    The loss may be noisy, and the forces may stand still while the energies gain. So either counts.
    """
    return max(_gain(progress, _steadiest(progress, settings)), _gain(progress, "loss"))


def still_pays(progress: Progress, settings: Settings) -> bool:
    """Whether as many epochs again would, if they gained as much as the last doubling."""
    least = settings.least_gain * _last_epoch(progress)
    return gain_of_doubling(progress, settings) > least and not _learns_by_heart(progress, settings)


def _learns_by_heart(progress: Progress, settings: Settings) -> bool:
    """Whether a start that was good already gains mostly on the training frames alone."""
    in_training = _gain(progress, _steadiest(progress, settings), "train")
    is_good = progress.refines_the_start(settings, progress.epoch)
    return is_good and 0 < gain_of_doubling(progress, settings) < in_training / 2


def _last_epoch(progress: Progress) -> int:
    return progress.held_out_until or progress.epoch


def _steadiest(progress: Progress, settings: Settings) -> str:
    return scoring_loss(settings).steadiest_metric(progress.metrics_of(_last_epoch(progress)))


def _gain(progress: Progress, metric: str, prefix: str | None = None) -> float:
    def error_at(epoch: int) -> float:
        rows = (progress.metrics_of(own, prefix) for own in range(epoch * 3 // 4 + 1, epoch + 1))
        return float(np.mean([row.get(metric, math.nan) for row in rows]))

    last = _last_epoch(progress)
    before = error_at(math.ceil(last / 2))
    return 1 - error_at(last) / before if before > 0 else 0.0


def reconsider_length(progress: Progress, settings: Settings) -> int:
    """After an epoch: the epochs to plan for from now on. It logs any decision."""
    planned = progress.planned_epochs
    if not progress.chooses_length or progress.epoch != epochs_before_decay(planned):
        return planned
    gain, pays = gain_of_doubling(progress, settings), still_pays(progress, settings)
    # Labels were corrected since, so the earlier errors say nothing.
    pays |= progress.first_comparable_epoch > progress.epoch * 3 // 8
    finding = f"Since epoch {math.ceil(progress.epoch / 2)}, the error has "
    finding += f"fallen by {gain:.1%}" if gain > 0 else "not fallen"
    if pays and planned < settings.epochs:
        planned = min(math.ceil(planned / (1 - DECAY_PART)), settings.epochs)
        logger.info(
            f"{finding}, so the run goes on. It now expects {planned} epochs, and takes at most "
            f"{settings.epochs}."
        )
        return planned
    if pays:
        finding += f", but a run without --epochs takes at most {planned}"
    elif _learns_by_heart(progress, settings):
        finding += ", while the training error has fallen far more"
    logger.info(f"{finding}. The learning rate now decays, and the run ends after epoch {planned}.")
    return planned
