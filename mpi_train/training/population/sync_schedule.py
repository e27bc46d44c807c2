"""After which epochs members meet. At each meeting all wait for the slowest."""

from mpi_train.config.resolved import Settings

STEPS_PER_INTERVAL = 500  # makes that wait and the copy of a member small costs, on any link
FEWEST_INTERVALS = 10


def interval_of(settings: Settings) -> int:
    """Epochs between pbt's replacements, and between the lineage's lines."""
    return settings.pbt_interval or _usual_interval(settings)


def next_meeting(settings: Settings, earliest: int) -> int:
    """The number of its epoch, from `earliest` on."""
    if settings.early_stop_patience or settings.save_checkpoint:  # these act on single epochs
        return earliest
    intervals = interval_of(settings), _usual_interval(settings)
    multiples = (earliest + -earliest % interval for interval in intervals)
    return max(earliest, min(settings.epochs, *multiples))


def _usual_interval(settings: Settings) -> int:
    longest = max(1, settings.epochs // FEWEST_INTERVALS)
    return min(-(-STEPS_PER_INTERVAL // settings.steps_per_epoch), longest)
