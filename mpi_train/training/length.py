"""When a run without --epochs ends.

Its plan always leaves the last quarter to the rate's decay. Where that would begin, the run asks
whether more work still pays. If so, the plan grows by a third.
"""

import math

import numpy as np

from mpi_train.config.resolved import Settings
from mpi_train.console import logger
from mpi_train.model.record import DRIFT_LIMIT, TrainingRecord
from mpi_train.optim.schedule import DECAY_PART, epochs_before_decay
from mpi_train.step.progress import Progress
from mpi_train.training.epochs import scoring_loss

LEAST_GAIN_AN_EPOCH = 0.00125  # of the error
LEAST_GAIN_FOR_DRIFT = 0.1  # of twice the epochs, where they would cost other materials


def gain_of_doubling(progress: Progress, settings: Settings) -> float:
    """The part of the error that the second half of the comparable epochs has removed.

    The loss may be noisy, and the forces may stand still while the energies gain. So either counts.
    """
    last = progress.held_out_until or progress.epoch

    def error_at(epoch: int, metric: str) -> float:
        epochs = range(epoch * 3 // 4 + 1, epoch + 1)
        return float(np.mean([progress.metrics_of(own).get(metric, math.nan) for own in epochs]))

    def gain_in(metric: str) -> float:
        before = error_at(math.ceil(last / 2), metric)
        return 1 - error_at(last, metric) / before if before > 0 else 0.0

    steadiest = scoring_loss(settings).steadiest_metric(progress.metrics_of(last))
    return max(gain_in(steadiest), gain_in("loss"))


def still_pays(progress: Progress, settings: Settings) -> bool:
    """Whether as many epochs again would, if they gained as much as the last doubling."""
    epochs = progress.held_out_until or progress.epoch
    return gain_of_doubling(progress, settings) > LEAST_GAIN_AN_EPOCH * epochs


def reconsider_length(progress: Progress, settings: Settings, start: TrainingRecord) -> int:
    """After an epoch: the epochs to plan for from now on. It logs any decision."""
    planned = progress.planned_epochs
    if not progress.chooses_length or progress.epoch != epochs_before_decay(planned):
        return planned
    gain, drift = gain_of_doubling(progress, settings), progress.history[-1].get("drift", 0)
    # Drift grows with the root of the work at most. Once past the limit, nothing is left to lose.
    now, later = (start.with_drift(drift / math.sqrt(part), ()) for part in (1, 1 - DECAY_PART))
    is_costly = settings.keep_general and now.drift <= DRIFT_LIMIT < later.drift
    pays = still_pays(progress, settings) and (gain > LEAST_GAIN_FOR_DRIFT or not is_costly)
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
    elif still_pays(progress, settings):
        finding += ", which is not worth forgetting other materials"
    logger.info(f"{finding}. The learning rate now decays, and the run ends after epoch {planned}.")
    return planned
