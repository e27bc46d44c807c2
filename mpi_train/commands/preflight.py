"""What `train` refuses before any work. `check` refuses the same."""

from pathlib import Path

from mpi_train.config.accept import Doubts
from mpi_train.config.nep_input import review_nep_input
from mpi_train.config.path_options import check_paths
from mpi_train.config.train import TrainConfig
from mpi_train.parallel.world import World
from mpi_train.run.folder import RunFolder


def check_before_training(world: World, config: TrainConfig) -> None:
    """Collective."""
    world.each(lambda: check_paths(config, world.is_root) if world.host.is_root else None)
    world.on_root(lambda: _check_settings(config))


def _check_settings(config: TrainConfig) -> None:
    review_nep_input(config.train_data_path, Doubts(config.accept))
    folder = RunFolder(Path(config.save_path).expanduser())
    # In a continued run, a stored setting may be what gives an option its effect.
    if config.overwrite or not folder.holding(("checkpoint*.pt",)):
        config.refuse_options_without_effect()
