"""The `learn` command."""

from pathlib import Path

from mpi_train.commands import train
from mpi_train.config.learn import LearnConfig
from mpi_train.config.path_options import check_paths
from mpi_train.learning.folder import LearnFolder
from mpi_train.learning.labeller import check_command
from mpi_train.learning.loop import Loop
from mpi_train.session import Session


def run(session: Session, config: LearnConfig) -> None:
    """Collective. Starts or continues the loop in `config.save_path`."""
    world, folder = session.world, LearnFolder(Path(config.save_path).expanduser())
    world.on_root(lambda: check_paths(config))
    world.on_root(lambda: check_command(config))
    session.stop.max_time = config.max_time
    try:
        world.on_root(folder.claim)
        Loop(session, config, folder, train.run).run()
    finally:
        folder.release()
        session.log.close()
