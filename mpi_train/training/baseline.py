"""What the starting model has to say before it changes: labels for replay, and its own errors."""

import numpy as np
from loguru import logger

from mpi_train.calibration.replay_labels import labelled_for_replay
from mpi_train.calibration.sample import draw_sample
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device
from mpi_train.evaluation.placement import evaluator_on
from mpi_train.loss import Loss
from mpi_train.model.stock_files import model_from_checkpoint
from mpi_train.parallel.world import World
from mpi_train.run.checkpoints import Checkpoint
from mpi_train.tables import error_table
from mpi_train.training.replay import replay_from
from mpi_train.training.splits import Splits


def consult_starting_model(
    world: World, device: Device, config: TrainConfig, origin: Checkpoint, splits: Splits
) -> Splits:
    """Collective. Replay's labels are made at each start, so no checkpoint has to hold them."""
    is_new = not origin.state
    if config.from_scratch or not (is_new or splits.general):
        return splits
    evaluator = world.each(
        lambda: evaluator_on(device, model_from_checkpoint(origin.start, "the checkpoint"), config)
    )
    scored = {"valid": splits.valid} if splits.valid else {"train": draw_sample(splits.train)}
    if splits.general is not None:
        general = Subset(labelled_for_replay(world, evaluator, splits.general), splits.general.rows)
        replay = replay_from(splits.train.dataset, general)
        splits, scored["replay"] = splits._replace(replay=replay), replay.held_out
    if is_new:
        speeds = np.ones(world.size)
        errors = {
            name: evaluator.score(world, rows, Loss(), speeds) for name, rows in scored.items()
        }
        logger.info(f"The starting model's errors:\n{error_table(errors)}")
    return splits
