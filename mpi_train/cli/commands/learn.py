"""The `learn` command."""

from pathlib import Path

from mpi_train.cli.commands import train
from mpi_train.config.learn import LearnConfig
from mpi_train.config.option import check_paths
from mpi_train.data.readers import Needs, ReadNotes, find_sources, read_frames
from mpi_train.liveness import excused_wait
from mpi_train.session import Session
from mpi_train.workflows.learn.folder import LearnFolder
from mpi_train.workflows.learn.labeller import check_command
from mpi_train.workflows.learn.loop import Loop
from mpi_train.workflows.learn.trainings import Trainings


def run(session: Session, config: LearnConfig) -> None:
    """Starts or continues the loop in `config.save_path`. Collective."""
    world = session.world
    world.on_root(lambda: check_paths(config))
    world.on_root(lambda: check_command(config))
    folder = LearnFolder(Path(config.save_path).expanduser())
    session.stop.max_time = config.max_time
    try:
        world.on_root(folder.claim)
        trainings = Trainings(session, config, folder, train.run)
        _check_trainings(session, trainings)
        Loop(session, config, folder, trainings).run()
    finally:
        folder.release()
        session.log.close()


def _check_trainings(session: Session, trainings: Trainings) -> None:
    """What would otherwise be refused only after the labelling."""
    config, start = trainings.config, trainings.config.load_model_path
    paths = {"save_path": config.save_path, "train_data_path": config.train_data_path}
    training = trainings.config_for(0, start, **paths, **trainings.committee_settings(start))
    train.check_before_training(session.world, training)
    train.step_options(session, training)

    def read_replay_data() -> None:
        if config.replay_data_path and not trainings.folder.rounds_begun():
            sources = find_sources(config.replay_data_path)
            for _ in read_frames(sources, training, ReadNotes(), needs=Needs(())):
                pass

    with excused_wait():
        session.world.on_root(read_replay_data)
