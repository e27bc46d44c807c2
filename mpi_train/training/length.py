"""When a run without --epochs ends.

Its plan always leaves the last quarter to the rate's decay. Where that would begin, the run asks
whether more work still pays. If so, the plan grows by a third.
"""

import math

import numpy as np

from mpi_train.config.resolved import Settings
from mpi_train.console import logger
from mpi_train.model.record import DRIFT_LIMIT
from mpi_train.optim.schedule import DECAY_PART, epochs_before_decay
from mpi_train.startup.drift import SAFE_DRIFT
from mpi_train.step.progress import Progress
from mpi_train.training.epochs import scoring_loss

# The part of the error that twice the work must remove, and where it would cost other materials.
LEAST_GAIN, LEAST_GAIN_FOR_DRIFT = 0.03, 0.1


def gain_of_doubling(progress: Progress, settings: Settings) -> float:
    """The part of the error that the second half of the comparable epochs has removed."""
    last = progress.held_out_until or progress.epoch
    metric = scoring_loss(settings).steadiest_metric(progress.metrics_of(last))

    def error_at(epoch: int) -> float:
        epochs = range(epoch * 3 // 4 + 1, epoch + 1)
        return float(np.mean([progress.metrics_of(own).get(metric, math.nan) for own in epochs]))

    before = error_at(math.ceil(last / 2))
    return 1 - error_at(last) / before if before > 0 else 0.0


def reconsider_length(progress: Progress, settings: Settings) -> int:
    """After an epoch: the epochs to plan for from now on. It logs any decision."""
    planned = progress.planned_epochs
    if not progress.chooses_length or progress.epoch != epochs_before_decay(planned):
        return planned
    gain, drift = gain_of_doubling(progress, settings), progress.history[-1].get("drift", 0)
    # Beyond the limit, the model serves no other material anyway.
    is_costly = settings.keep_general and SAFE_DRIFT < drift <= DRIFT_LIMIT
    pays = gain > (LEAST_GAIN_FOR_DRIFT if is_costly else LEAST_GAIN)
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
    elif gain > LEAST_GAIN:
        finding += ", which is not worth more drift from the starting model"
    logger.info(f"{finding}. The learning rate now decays, and the run ends after epoch {planned}.")
    return planned
