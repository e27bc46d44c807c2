"""Round after round, from wherever the run folder shows that the loop has got to."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mpi_train.config.learn import DEFAULT_LEARNING_MEMBERS, LearnConfig
from mpi_train.config.reading import ReadOptions
from mpi_train.config.toml_file import to_toml
from mpi_train.config.train import TrainConfig
from mpi_train.config.values import fields_of
from mpi_train.console import logger
from mpi_train.errors import InputError, RunError, StoppedEarly
from mpi_train.evaluation.committee import committee_size, find_models, model_digests
from mpi_train.files import BEST_MODEL, explaining_write_errors
from mpi_train.learning import folder as files
from mpi_train.learning.exploration import MdRun, plan_runs, require_known_elements
from mpi_train.learning.folder import LearnFolder, write_file, write_record
from mpi_train.learning.frames import (
    assign_sides,
    digest_of,
    read_atoms,
    read_given_labels,
    read_structures,
    write_atoms,
)
from mpi_train.learning.output import publish, publish_models, summary_text
from mpi_train.learning.round import Round
from mpi_train.liveness import excused_wait
from mpi_train.model.stock_files import read_model
from mpi_train.run.folder import CONFIG, REPORT, RunFolder
from mpi_train.session import Session

# Those of `train` that `learn` has too, with another meaning or for other files.
OWN_OPTIONS = {*fields_of(ReadOptions), "valid_fraction", "population"} - {"keep_isolated_atoms"}
READING_OPTIONS = (*fields_of(ReadOptions), "label_file", "accept")


@dataclasses.dataclass
class Loop:
    """Methods are collective unless they say otherwise."""

    session: Session
    config: LearnConfig
    folder: LearnFolder
    train: Callable[[Session, TrainConfig], None]

    def run(self) -> None:
        world, config = self.session.world, self.config
        self._training_config(0, config.load_model_path)  # refuses conflicting options now
        self.session.device_for(config)
        with excused_wait():
            runs = world.from_root(self._open)
        if world.size > len(runs):
            logger.warning(f"Only {len(runs)} of the {world.size} ranks explore. Raise --md_runs.")
        with self._recording_the_end():
            last, has_converged = self._run_rounds(runs)
            self._finish(last, has_converged)

    def _run_rounds(self, runs: list[MdRun]) -> tuple[int, bool]:
        """The last round that was trained, and whether nothing doubtful was left after it."""
        world, config, folder = self.session.world, self.config, self.folder
        model = config.load_model_path
        if config.train_data_path:
            model = self._train_round(0, model)
        last = max(config.rounds, world.from_root(folder.rounds_begun))
        for number in range(1, last + 1):
            this = Round(self.session, config, folder, number, model)
            if self._lacks(number, files.SELECTION) and not this.select(runs):
                return number - 1, True
            if self._lacks(number, files.LABELLING):
                this.label()
            model = self._train_round(number, model)
        return last, False

    def _lacks(self, number: int, record: str) -> bool:
        """Whether that phase is still to be done. Before one, the loop may stop."""
        world = self.session.world
        if world.from_root(lambda: self.folder.record(number, record) is not None):
            return False
        world.on_root(partial(publish, self.folder, "running"))
        if reason := next(filter(None, world.all_gather(self.session.stop.reason)), None):
            raise StoppedEarly(f"Stopped by {reason}.")
        return True

    def _train_round(self, number: int, start: str) -> str:
        """Returns the committee's folder."""
        world, path = self.session.world, self.folder.round(number)
        if self._lacks(number, files.TRAINED):
            logger.info(f"Round {number}: training the committee")
            members = world.from_root(lambda: committee_size(Path(start).expanduser()))
            members = self.config.population or members or DEFAULT_LEARNING_MEMBERS
            # Labels are too dear to resample. Members differ by their start and the frames' order.
            committee = {"population_mode": "committee", "population": members, "resample": False}
            self._fit(number, start, path / files.TRAINING, **committee)
            world.on_root(lambda: self._close_round(number))
        return str(path / files.TRAINING)

    def _finish(self, last: int, has_converged: bool) -> None:
        world, config, path = self.session.world, self.config, self.folder.round(last)
        if has_converged:
            logger.info("Nothing doubtful and new is left, so the loop ends early.")
        best = path / files.TRAINING
        if config.final_epochs:
            logger.info("Training the committee's best member to the end")
            start, best = str(best / BEST_MODEL), path / files.FINAL
            self._fit(last, start, best, epochs=config.final_epochs)

        def finish() -> None:
            publish_models(self.folder, best, path / files.TRAINING)
            final = RunFolder(best).read_summary()["best"]
            report = str((best / REPORT).relative_to(self.folder.path))
            publish(self.folder, "finished", converged=has_converged, best=final, report=report)
            logger.info(summary_text(self.folder))

        world.on_root(finish)

    def _fit(self, number: int, start: str, save_path: Path, **settings: Any) -> None:
        session = self.session
        data = session.world.from_root(lambda: self._write_sides(number))
        config = self._training_config(number, start, save_path=save_path, **data, **settings)
        session.log.close()  # a training has a log of its own
        try:
            self.train(session, config)
        except RunError as error:
            if "--overwrite" in str(error):
                error.args = (
                    f"{error}\nlearn has no --overwrite. Instead, remove {save_path} alone, which "
                    "holds no label.",
                )
            raise
        finally:
            with contextlib.suppress(OSError):
                if session.world.is_root:
                    session.log.open(self.folder.path / files.LOG)

    def _training_config(self, number: int, start: str, **settings: Any) -> TrainConfig:
        """On this rank alone."""
        shared = (fields_of(TrainConfig).keys() & fields_of(LearnConfig).keys()) - OWN_OPTIONS
        values = {name: getattr(self.config, name) for name in shared}
        values |= {"load_model_path": start, "seed": (self.config.seed + number) % 2**32}
        config = TrainConfig(**values | settings)
        config.refuse_options_without_effect()
        return config

    @contextlib.contextmanager
    def _recording_the_end(self) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            is_stop = isinstance(error, StoppedEarly)
            if self.session.world.is_root:
                self.session.log.append(str(error))
                with contextlib.suppress(RunError):
                    publish(self.folder, "stopped" if is_stop else "failed", message=str(error))
            if is_stop and "continues" not in str(error):
                raise StoppedEarly(f"{error}\nThe same command continues the loop.") from None
            raise

    # The rest runs on the root alone.

    def _open(self) -> list[MdRun]:
        """Nothing is written before the structures and the model are accepted."""
        config, folder = self.config, self.folder
        if config.valid_data_path and not config.train_data_path:
            raise InputError(
                "--valid_data_path needs --train_data_path. Without either, learn holds out a part "
                "of its own labels."
            )
        structures = read_structures(config.structure_path, config)
        runs, models = plan_runs(structures, config), find_models([config.load_model_path])
        if not config.train_data_path:
            require_known_elements(structures, map(read_model, models), config)
        folder.require_same_start(
            {
                "load_model_path": model_digests(models),
                "train_data_path": digest_of(config.train_data_path),
                "valid_data_path": digest_of(config.valid_data_path),
            }
        )
        folder.follow_reading_options({name: getattr(config, name) for name in READING_OPTIONS})
        if config.train_data_path and folder.record(0, files.LABELLING) is None:
            self._copy_given_labels()
        with explaining_write_errors(folder.path / files.LOG):
            self.session.log.open(folder.path / files.LOG)
        write_file(folder.path / CONFIG, to_toml(config).encode(errors="replace"))
        return runs

    def _copy_given_labels(self) -> None:
        config, path = self.config, self.folder.round(0)
        frames = list(read_given_labels(config.train_data_path, config))
        if not frames:
            raise InputError("--train_data_path has no label that can be used.")
        held_out = list(read_given_labels(config.valid_data_path, config))
        assign_sides(frames, [], 0.0 if held_out else config.valid_fraction)
        for atoms in held_out:
            atoms.info["split"] = "valid"
        write_atoms(path / files.LABELLED, [*frames, *held_out])
        write_record(path / files.LABELLING, {"given": len(frames) + len(held_out), "labels": []})

    def _write_sides(self, number: int) -> dict[str, list[Path]]:
        """The given labels have files of their own, so that another level of theory shows."""
        paths: dict[str, list[Path]] = {f"{side}_data_path": [] for side in files.SIDES}
        groups = {0: range(1)} if self.config.train_data_path else {}
        groups |= {number: range(1, number + 1)} if number else {}
        for owner, numbers in groups.items():
            sources = (self.folder.round(own) / files.LABELLED for own in numbers)
            frames = [atoms for source in sources for atoms in read_atoms(source)]
            for side in files.SIDES:
                if chosen := [atoms for atoms in frames if atoms.info["split"] == side]:
                    write_atoms(path := self.folder.round(owner) / f"{side}.xyz", chosen)
                    paths[f"{side}_data_path"].append(path)
        return paths

    def _close_round(self, number: int) -> None:
        training = self.folder.round(number) / files.TRAINING
        best = RunFolder(training).read_summary()["best"]
        errors = {key: best[key] for key in best if key.startswith(("valid_mae", "valid_rmse"))}
        publish_models(self.folder, training, training)
        write_record(training.with_name(files.TRAINED), errors)
