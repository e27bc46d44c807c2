"""Round after round, from wherever the run folder shows that the loop has got to."""

import dataclasses
from functools import partial
from typing import Any

from mpi_train.config.learn import LearnConfig
from mpi_train.config.toml_file import to_toml
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.distributed_read import GraphBuilder
from mpi_train.data.readers import Needs
from mpi_train.errors import RunError, StoppedEarly
from mpi_train.files import BEST_MODEL, write_json, write_whole
from mpi_train.inference.committee import find_models, model_digests
from mpi_train.liveness import excused_wait
from mpi_train.run_folder.folder import CONFIG, REPORT, RunFolder
from mpi_train.session import Session
from mpi_train.startup.intake import with_kind_of_model
from mpi_train.startup.splits import trained_labels
from mpi_train.startup.starting_model import require_matching_options
from mpi_train.tables import Row
from mpi_train.workflows.learn import folder as files
from mpi_train.workflows.learn.exploration import (
    MdRun,
    check_elements,
    plan_runs,
    read_for_learning,
)
from mpi_train.workflows.learn.folder import LearnFolder
from mpi_train.workflows.learn.frames import (
    assign_sides,
    digest_of,
    read_given_labels,
    read_structures,
    require_stated_lengths,
    write_atoms,
)
from mpi_train.workflows.learn.labelling import Labelling
from mpi_train.workflows.learn.output import publish, publish_models, summary_text
from mpi_train.workflows.learn.results import USUAL_READING, reading_of
from mpi_train.workflows.learn.selecting import Selecting
from mpi_train.workflows.learn.trainings import Trainings
from mpi_train.workflows.learn.upgrade import upgrade


@dataclasses.dataclass
class Loop:
    """Runs the rounds that are left. Methods are collective unless they say otherwise."""

    session: Session
    config: LearnConfig
    folder: LearnFolder
    trainings: Trainings

    def run(self) -> None:
        session, world = self.session, self.session.world
        training = self.trainings.config_for(0, self.config.load_model_path)
        with excused_wait():
            runs, reading_before = world.from_root(partial(self._open, training))
        if world.size > len(runs):
            logger.warning(f"Only {len(runs)} of the {world.size} ranks explore. Raise --md_runs.")
        with session.recording_the_end(self._write_end):
            world.on_root(partial(self._publish, "running"))
            try:
                upgrade(self.trainings, reading_before)
                self._finish(*self._run_rounds(runs))
            except StoppedEarly as stop:
                again = "Repeating it continues the loop, and asks for no label twice."
                raise StoppedEarly(f"{stop}\nThe command has not finished. {again}") from None

    def _run_rounds(self, runs: list[MdRun]) -> tuple[int, bool]:
        """The last round that was trained, and whether nothing doubtful was left after it."""
        world, config, folder = self.session.world, self.config, self.folder
        starts = {1: config.load_model_path}  # the model that each round begins with

        def labelling(number: int) -> Labelling:
            return Labelling(self.session, config, folder, number, starts[number], self.trainings)

        if config.train_data_path:
            if self._lacks(0, files.LABELLING):
                self._take_given_labels()
            starts[1] = self._train_round(0, config.load_model_path)
        last = max(config.rounds, world.from_root(folder.rounds_begun))
        for number in range(1, last + 1):
            selecting = Selecting(self.session, config, folder, number, starts[number])
            if self._lacks(number, files.SELECTION) and not selecting.select(runs):
                return number - 1, True
            if self._lacks(number, files.LABELLING):
                labelling(number).label()
                for earlier in range(1, number):  # their late results had that long to come
                    labelling(earlier).read_again()
            else:
                labelling(number).read_again()
            starts[number + 1] = self._train_round(number, starts[number])
        return last, False

    def _take_given_labels(self) -> None:
        config, path = self.config, self.folder.round(0)
        training = self.trainings.config_for_given_labels()
        model, splits, _ = self.trainings.review(training)
        graphs = GraphBuilder(model.shape.cutoff, model.shape.max_z, True, True)
        needs = Needs(trained_labels(training))

        def copy() -> None:
            frames, held_out = (
                list(read_given_labels(patterns, config, needs, graphs))
                for patterns in (config.train_data_path, config.valid_data_path)
            )
            assign_sides(frames, [], 0.0 if held_out else config.valid_fraction)
            for atoms in held_out:
                atoms.info["split"] = "valid"
            write_atoms(path / files.LABELLED, [*frames, *held_out])
            record = {"given": len(frames) + len(held_out), "accepted": splits.review.accepted}
            write_json(path / files.LABELLING, record | {"labels": []})

        with excused_wait():
            self.session.world.on_root(copy)

    def _lacks(self, number: int, record: str) -> bool:
        """Whether that phase is still to be done. Before one, the loop may stop."""
        world = self.session.world
        if world.from_root(lambda: self.folder.record(number, record) is not None):
            return False
        self.session.log.relay_warnings()
        world.on_root(partial(self._publish, "running"))
        self.session.stop_if_asked(or_late=True)
        return True

    def _train_round(self, number: int, start: str) -> str:
        """Returns the committee's folder."""
        world, path = self.session.world, self.folder.round(number)
        if not world.from_root(lambda: self.folder.has_training_labels(number)):
            return start
        if self._lacks(number, files.TRAINED):
            logger.info(f"Round {number}: training the committee")
            committee = self.trainings.committee_settings(start)
            self.trainings.fit(number, start, path / files.TRAINING, **committee)
            world.on_root(lambda: self._close_round(number))
        return str(path / files.TRAINING)

    def _finish(self, last: int, has_converged: bool) -> None:
        world, config, path = self.session.world, self.config, self.folder.round(last)
        if not world.from_root(lambda: self.folder.has_training_labels(last)):
            raise RunError("No label is left to train on. Mend the labeller, and raise --rounds.")
        if has_converged:
            logger.info("Nothing doubtful and new is left, so the loop ends early.")
        best = path / files.TRAINING
        if config.final_epochs:
            logger.info("Training the committee's best member to the end")
            start, best = str(best / BEST_MODEL), path / files.FINAL
            self.trainings.fit(last, start, best, epochs=config.final_epochs)
        self.session.log.relay_warnings()

        def finish() -> None:
            publish_models(self.folder, best, path / files.TRAINING)
            final = RunFolder(best).read_summary()["best"]
            report = str((best / REPORT).relative_to(self.folder.path))
            self._publish("finished", converged=has_converged, best=final, report=report)
            logger.info(summary_text(self.folder))

        world.on_root(finish)

    # The rest runs on the root alone.

    def _publish(self, status: str, **details: Any) -> None:
        self.folder.require_in_place()
        publish(self.folder, self.session.log.warnings, self.config, status, **details)

    def _write_end(self, status: str, message: str) -> None:
        self.folder.follow_a_move()
        publish(self.folder, self.session.log.warnings, self.config, status, message=message)

    def _open(self, training: TrainConfig) -> tuple[list[MdRun], Row]:
        """Also returns the flags by which the job before read its labels.

        Nothing is written before the structures and the model are accepted.
        """
        config, folder, log = self.config, self.folder, self.session.log
        if config.length_unit and not folder.rounds_begun():
            require_stated_lengths(config)
        structures = read_structures(config.structure_path, config)
        runs, paths = plan_runs(structures, config), find_models([config.load_model_path])
        models = list(map(read_for_learning, paths))
        with logger.quietly():  # each training says what it reads
            training = with_kind_of_model(training)
        require_matching_options(training, models[0])
        if not config.train_data_path:
            check_elements(structures, models, config)
        folder.require_same_start(
            {
                "load_model_path": model_digests(paths),
                "train_data_path": digest_of(config.train_data_path),
                "valid_data_path": digest_of(config.valid_data_path),
            }
        )
        log.warnings.take_over(folder.read_summary(), "run")
        reading_before = folder.follow_reading_options(USUAL_READING | reading_of(config))
        log.open(folder.path / files.LOG)
        write_whole(folder.path / CONFIG, to_toml(config).encode(errors="replace"))
        return runs, reading_before

    def _close_round(self, number: int) -> None:
        training = self.folder.round(number) / files.TRAINING
        best = RunFolder(training).read_summary()["best"]
        errors = {key: best[key] for key in best if key.startswith(("valid_mae", "valid_rmse"))}
        publish_models(self.folder, training, training)
        write_json(training.with_name(files.TRAINED), errors)
