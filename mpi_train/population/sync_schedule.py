"""After which epochs members meet. At each meeting all wait for the slowest."""

from mpi_train.config.train import TrainConfig

STEPS_PER_INTERVAL = 500  # makes that wait and the copy of a member small costs, on any link
FEWEST_INTERVALS = 10


def interval_of(config: TrainConfig, steps_per_epoch: int) -> int:
    """Epochs between pbt's replacements, and between the lineage's lines."""
    return config.pbt_interval or _usual_interval(config, steps_per_epoch)


def next_meeting(config: TrainConfig, steps_per_epoch: int, earliest: int) -> int:
    """The number of its epoch, from `earliest` on."""
    if config.early_stop_patience or config.save_checkpoint:  # these act on single epochs
        return earliest
    intervals = interval_of(config, steps_per_epoch), _usual_interval(config, steps_per_epoch)
    multiples = (earliest + -earliest % interval for interval in intervals)
    return max(earliest, min(config.epochs, *multiples))


def _usual_interval(config: TrainConfig, steps_per_epoch: int) -> int:
    longest = max(1, config.epochs // FEWEST_INTERVALS)
    return min(-(-STEPS_PER_INTERVAL // steps_per_epoch), longest)
