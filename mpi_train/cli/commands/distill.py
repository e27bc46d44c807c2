"""The `distill` command: generate and label structures, train on them, and compare."""

from mpi_train.cli.commands import train
from mpi_train.config.distill import DistillConfig
from mpi_train.config.given import with_fallbacks
from mpi_train.config.option import check_paths
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.inference.prediction import NamedModel, load_models
from mpi_train.liveness import excused_wait
from mpi_train.run_folder.folder import BEST_MODEL, FINDINGS, MODEL_LABELLED, REPORT, RunFolder
from mpi_train.run_folder.tracker import require_tracker
from mpi_train.session import Session
from mpi_train.startup.intake import starting_point
from mpi_train.workflows.distill.comparison import (
    accuracy_warning,
    against_teacher,
    compare,
    comparison_text,
)
from mpi_train.workflows.distill.folder import (
    Record,
    begin_phase,
    claim_folder,
    hand_over_to_training,
    open_record,
    outside_the_training,
    write_outcome,
    write_phase,
)
from mpi_train.workflows.distill.generation import generate
from mpi_train.workflows.distill.given_data import GivenData, Sources, load_given_data, reviewed
from mpi_train.workflows.distill.teacher import Teacher


def run(session: Session, config: DistillConfig) -> None:
    """Starts or continues the run in `config.save_path`, and takes it to its end. Collective."""
    world = session.world
    session.stop.max_time = config.max_time
    folder = RunFolder.named(config.save_path)
    with outside_the_training(session, folder), world.freeing_groups():
        world.on_root(folder.claim_if_begun)
        world.each(lambda: check_paths(config, world.is_root) if world.host.is_root else None)
        teachers, data, record, training = _label(session, config, folder)
    _train(session, folder, training)
    with outside_the_training(session, folder):
        world.on_root(folder.claim)
        begin_phase(session, folder, "comparison")
        _compare(session, config, folder, teachers, data, record)


def _label(
    session: Session, config: DistillConfig, folder: RunFolder
) -> tuple[list[NamedModel], GivenData, Record, TrainConfig]:
    """Sees to it that the model-labelled file is whole."""
    world, path = session.world, folder.path / MODEL_LABELLED

    with excused_wait():  # a release may have to be downloaded
        stored, overwrites = world.from_root(lambda: claim_folder(config, folder))
    device, teachers = session.device_for(config), load_models(world, config.load_model_path)
    shape = teachers[0].model.shape
    training = config.for_training(path, shape.cutoff, shape.threebody_cutoff)
    _check_training(session, training)
    is_from_0_2 = bool(stored and stored.batches and stored.format == 1)
    data = load_given_data(world, config, teachers, path, session.stop_if_asked, is_from_0_2)
    if not is_from_0_2:  # which began without it, and must be able to finish
        data = reviewed(session, config, data)
    teacher = world.each(lambda: Teacher(teachers, device, config, session.stop))
    logger.info(f"Teacher: {teacher.name}")
    record = world.from_root(lambda: open_record(config, folder, stored, overwrites, data, teacher))
    data = data.holding_out(record.held_out)
    if not world.from_root(path.exists):
        teacher.name = record.teacher  # the same frames, even if its file has moved
        begin_phase(session, folder, "labelling")
        generate(session, folder, record, Sources(data.varied, record.seed), teacher)
    has_old_mirror = record.overwrote and bool(config.mirror_path)
    overwrite = world.from_root(lambda: hand_over_to_training(folder, has_old_mirror))
    return (
        teachers,
        data,
        record,
        with_fallbacks(training, {"seed": record.seed, "overwrite": overwrite}),
    )


def _check_training(session: Session, training: TrainConfig) -> None:
    """What would otherwise be refused only after the labelling."""
    training = train.check_before_training(session.world, training)
    starting_point(session.world, training)
    session.world.on_root(lambda: require_tracker(training))
    train.step_options(session, training)


def _train(session: Session, folder: RunFolder, training: TrainConfig) -> None:
    def write_end(status: str, message: str) -> None:
        if not folder.read_summary():  # it ended before it had a summary of its own
            write_phase(session, folder, "start of the training", status, message=message)

    with session.recording_the_end(write_end):
        train.run(session, training)


def _compare(
    session: Session,
    config: DistillConfig,
    folder: RunFolder,
    teachers: list[NamedModel],
    data: GivenData,
    record: Record,
) -> None:
    student = load_models(session.world, [str(folder.path / BEST_MODEL)])
    comparison = compare(session, {"teacher": teachers, "student": student}, data, config, record)
    session.log.relay_warnings()

    def finish() -> None:
        comparison["against_teacher"] = against_teacher(folder.read_json(FINDINGS))
        logger.info(comparison_text(comparison))
        with session.log.warnings.about("model"):
            if warning := accuracy_warning(comparison, are_drawn=not config.valid_data_path):
                logger.warning(warning)
            hot_run = comparison["hot_run"]
            (logger.info if hot_run["passed"] else logger.warning)(hot_run["message"])
        folder.require_in_place()
        write_outcome(folder, comparison, data.accepted, session.log.warnings)
        logger.info(f"Speed is set against error in {folder.path / REPORT}.")

    session.world.on_root(finish)
