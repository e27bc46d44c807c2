"""A round up to its labels. Each phase is collective, and ends by writing its record."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ase import Atoms

from mpi_train.calibration.offsets import OFFSET_MEND
from mpi_train.config.accept import Doubts
from mpi_train.config.hardware import HardwareOptions
from mpi_train.config.learn import LearnConfig
from mpi_train.config.predict import PredictOptions
from mpi_train.config.values import fields_of
from mpi_train.console import logger
from mpi_train.errors import InputError, RunError, StoppedEarly
from mpi_train.evaluation.committee import find_models, spread_factor
from mpi_train.evaluation.prediction import NamedModel, Predictions, load_models, predict
from mpi_train.learning import folder as files
from mpi_train.learning.choice import Assessment, assess, choose, doubtful
from mpi_train.learning.exploration import MdRun, Trajectory, explore
from mpi_train.learning.folder import LearnFolder, write_record
from mpi_train.learning.frames import (
    assign_sides,
    frame_of,
    label_of,
    labelled_atoms,
    labels_in_use,
    read_atoms,
    write_atoms,
)
from mpi_train.learning.labeller import Labeller
from mpi_train.learning.new_errors import Judged, errors_before_training
from mpi_train.learning.outcomes import (
    has_ended_badly,
    later_stage_in,
    left_out_warning,
    result_left_in,
)
from mpi_train.learning.results import (
    NoLabel,
    absurd_offset,
    absurdities,
    reading_of,
    surprise_of,
    with_reading,
)
from mpi_train.learning.trainings import Trainings
from mpi_train.liveness import excused_wait
from mpi_train.records import Frame
from mpi_train.session import Session
from mpi_train.tables import Row

POLL_SECONDS = 0.1
MOST_COMPARED = 500  # labelled frames, the latest, that candidates and new labels are set against


Results = dict[int, Frame | NoLabel]  # by the index of the structure in its round


class Verdict(NamedTuple):
    """Of a round's results, by index."""

    labels: dict[int, Judged]
    read_now: set[int]
    failures: dict[int, str]  # of those, why each is left out
    offset: str  # in words, if the fresh ones share an absurd one

    @property
    def used(self) -> dict[int, Judged]:
        return {index: own for index, own in self.labels.items() if index not in self.failures}

    @property
    def fresh(self) -> list[int]:
        return sorted(self.read_now - self.failures.keys())


@dataclasses.dataclass
class Round:
    session: Session
    config: LearnConfig
    folder: LearnFolder
    trainings: Trainings
    number: int
    model: str  # that the round begins with

    @property
    def path(self) -> Path:
        return self.folder.round(self.number)

    def select(self, runs: Sequence[MdRun]) -> bool:
        """False, with nothing written, if no frame needs a label."""
        world, config = self.session.world, self.config
        self.session.watchdog.activity = f"the dynamics of round {self.number}"
        logger.info(f"Round {self.number}: {len(runs)} runs of {config.md_steps} steps")
        ends = world.from_root(self._md_ends)
        trajectories = explore(self.session, self._models, runs, ends, config, self.number)
        frames = (frame_of(atoms, "dynamics") for own in trajectories for _, atoms in own.frames)
        candidates = self._predicted(frames, assess)
        known = self._predicted(world.on_root(self._earlier_frames) or (), assess)
        return world.from_root(lambda: self._choose(runs, trajectories, candidates, known))

    def label(self) -> None:
        world = self.session.world
        self.session.watchdog.activity = f"the labelling of round {self.number}"
        labeller = world.on_root(self._labeller)

        def poll() -> bool:
            assert labeller is not None
            if reason := self.session.stop.reason:
                raise StoppedEarly(f"Stopped by {reason}.{labeller.left_running()}")
            return labeller.poll()

        # Ranks sleep here. Waiting in MPI, they would take the cores that the labeller needs.
        with excused_wait():
            while not world.from_root(poll):
                time.sleep(POLL_SECONDS)
        results, reading = labeller.results if labeller else {}, reading_of(self.config)
        verdict = self._judged(results)
        world.on_root(lambda: self._require_a_label(verdict, labeller))
        try:
            accepted = self._reviewed(verdict)
        except InputError as error:
            raise InputError(
                f"The labels of round {self.number} are refused. {error}\nNo label is lost. If you "
                "repeat the command with other flags, they are read again. If the labeller was "
                f"wrong, mend it, and rename {self.path / files.LABELS} to have them made anew."
            ) from None
        world.on_root(lambda: self._write(verdict, accepted, reading))

    def read_again(self) -> None:
        """Takes in what a closed round left out, as far as it can be used by now.

        The round's own flags come first, since today's may be meant for another labeller.
        """
        world, today = self.session.world, reading_of(self.config)
        self.session.watchdog.activity = f"the reading of round {self.number}'s results"
        for reading in (None, today):
            results = world.on_root(partial(self._results_by_now, reading)) or {}
            if not world.any(bool(results)):
                continue
            verdict, accepted = self._judged(results), []
            try:
                accepted = self._reviewed(verdict)
            except InputError as error:  # the loop has gone on without them, and still can
                for index in verdict.fresh:
                    verdict.failures[index] = str(error)
            world.on_root(partial(self._write, verdict, accepted, reading))

    def _judged(self, results: Results) -> Verdict:
        """Empty except on the root. `results` take the place of the round's stored ones."""
        world = self.session.world
        labels = world.on_root(lambda: self._labels_with(results)) or {}
        failures = {i: str(own) for i, own in results.items() if isinstance(own, NoLabel)}
        new = self._predicted(labels.values(), _with_predictions)
        earlier = self._predicted(world.on_root(self._earlier_frames) or (), _with_predictions)

        def judge() -> str:
            now, then = ([surprise_of(*own) for own in each] for each in (new, earlier))
            reasons = zip(labels, absurdities(now, then, self.config.accept), strict=True)
            failures.update((i, reason) for i, reason in reasons if reason and i in results)
            pairs = zip(labels, now, strict=True)
            return absurd_offset(
                [own for i, own in pairs if i in results and i not in failures], then
            )

        offset = world.from_root(judge)
        return Verdict(dict(zip(labels, new, strict=True)), set(results), failures, offset)

    def _reviewed(self, verdict: Verdict) -> list[str]:
        """Raises InputError as `train` would. Returns the names of the accepted doubts."""
        if not self.session.world.any(bool(verdict.fresh)):
            return []
        new = [self._as_label(index, verdict.labels[index][0]) for index in verdict.fresh]
        accepted = self.trainings.review_round(self.number, self.model, new)
        # The review compares only like structures, but so large an offset needs no likeness.
        is_settled = self.config.offset_per_file or {"energy_offsets", "mixed_settings"} & {
            *accepted
        }
        if verdict.offset and self.config.include_energy and not is_settled:
            doubts = Doubts(self.trainings.config_for(self.number, self.model).accept, accepted)
            with self.session.log.warnings.about("run"):
                doubts.refuse("energy_offsets", verdict.offset, OFFSET_MEND)
        return accepted

    @functools.cached_property
    def _models(self) -> list[NamedModel]:
        return load_models(self.session.world, [self.model])

    def _predicted(self, frames: Iterable[Frame], convert: Callable[[Predictions], Any]) -> list:
        """Empty except on the root."""
        session, found = self.session, list[Any]()
        device, options = session.device_for(self.config), self._options
        predict(session.world, device, self._models, frames, options, found.extend, convert)
        return found

    @property
    def _options(self) -> PredictOptions:
        """The loop's own files need none of the user's keys and units."""
        names = (*fields_of(HardwareOptions), "accept")
        return PredictOptions(**{name: getattr(self.config, name) for name in names})

    # The rest runs on the root alone.

    def _earlier_frames(self) -> list[Frame]:
        frames = map(label_of, labels_in_use(self.folder, range(self.number)))
        usable = [own for own in frames if own.forces is not None and len(own.numbers) > 1]
        return usable[-MOST_COMPARED:]

    def _md_ends(self) -> dict[str, Atoms]:
        path = self.folder.round(self.number - 1) / files.MD_ENDS
        return {atoms.info["md_run"]: atoms for atoms in read_atoms(path)} if path.exists() else {}

    def _choose(
        self,
        runs: Sequence[MdRun],
        trajectories: list[Trajectory],
        candidates: list[Assessment],
        known: list[Assessment],
    ) -> bool:
        config, pairs = self.config, list(zip(runs, trajectories, strict=True))
        places = [(run, step, atoms) for run, own in pairs for step, atoms in own.frames]
        explosions = [
            run.described() | {"reason": own.explosion} for run, own in pairs if not own.end
        ]
        for own in explosions:
            with self.session.log.warnings.about("run"):
                logger.warning(
                    f"In round {self.number}, a run of {own['structure']} at "
                    f"{own['temperature']:g} K exploded, and is used up to there. {own['reason']}"
                )
        # Only a calibration on this run's labels can say that the model is good enough.
        factor = spread_factor(find_models([self.model])) if known else None
        least = config.target_error / factor if factor and not explosions else 0.0
        indices = doubtful(candidates, least)
        signatures = (own.signature for own in known)
        picks = choose([candidates[i] for i in indices], signatures, config.labels_per_round)
        logger.info(
            f"Round {self.number}: {len(indices)} of {len(candidates)} frames are doubtful, and "
            f"{len(picks)} of those are selected"
        )
        if not picks and (explosions or not known):
            raise RunError(
                "The dynamics gave no frame that is worth a label. Check the structure, and lower "
                "--temperature or --time_step. Then repeat the command."
            )
        if not picks:
            return False
        frames = []
        for index in (indices[pick] for pick in picks):
            (run, step, _), spread = places[index], candidates[index].force_spread
            calibrated = factor * spread if factor and spread else None
            spreads = {"force_spread": spread, "calibrated_force_spread": calibrated}
            frames.append(run.described() | {"step": step} | spreads)
        write_atoms(self.path / files.SELECTED, (places[indices[pick]][2] for pick in picks))
        write_atoms(self.path / files.MD_ENDS, (own.end for own in trajectories if own.end))
        counts = {"explored": len(candidates), "doubtful": len(indices)}
        write_record(
            self.path / files.SELECTION, counts | {"explosions": explosions, "frames": frames}
        )
        return True

    def _labeller(self) -> Labeller:
        logger.info(f"Round {self.number}: labelling {len(self._asked)} structures")
        return Labeller(self.path / files.LABELS, self._asked, self.config)

    def _folder_of(self, index: int) -> Path:
        return self.path / files.LABELS / str(index)

    def _in_use(self) -> dict[int, Atoms]:
        stored = labels_in_use(self.folder, [self.number])
        return {int(Path(atoms.info["label_folder"]).name): atoms for atoms in stored}

    def _labels_with(self, results: Results) -> dict[int, Frame]:
        stored = {index: label_of(atoms) for index, atoms in self._in_use().items()}
        return {i: own for i, own in sorted((stored | results).items()) if isinstance(own, Frame)}

    def _results_by_now(self, reading: Row | None) -> Results:
        """Those that may change the record. Without `reading`, each is read by its own flags."""
        found, in_use, today = Results(), self._in_use(), reading_of(self.config)
        for index, row in enumerate(self.folder.labelling(self.number)["labels"]):
            folder, is_own = self._folder_of(index), reading is None
            if not folder.is_dir() or not (row["failure"] or has_ended_badly(folder)):
                continue
            config = with_reading(self.config, row["reading"] if reading is None else reading)
            if is_own and not row["failure"]:
                if later := later_stage_in(folder, self._asked[index], in_use[index], config):
                    found[index] = later
            elif row["failure"] and not (is_own and row["reading"] == today):
                result = result_left_in(folder, self._asked[index], config)
                if isinstance(result, Frame) or (not is_own and str(result) != row["failure"]):
                    found[index] = result
        return found

    @functools.cached_property
    def _asked(self) -> list[Atoms]:
        return read_atoms(self.path / files.SELECTED)

    def _as_label(self, index: int, frame: Frame) -> Atoms:
        atoms, place = labelled_atoms(frame), self._folder_of(index).relative_to(self.folder.path)
        atoms.info |= {"round": self.number, "label_folder": str(place)}
        return atoms

    def _require_a_label(self, verdict: Verdict, labeller: Labeller | None) -> None:
        if labeller and not verdict.used:
            labeller.allow_retry()
            raise RunError(
                f"Round {self.number} gave no label that can be used. In {labeller.folders[0]}: "
                f"{verdict.failures[0]}\nMend that, and repeat the command. It reads these results "
                "again, and labels anew what failed. A result that is there, or may still come, is "
                "asked for again only if you rename its folder, or change --label_command or "
                "--label_timeout."
            )

    def _write(self, verdict: Verdict, accepted: list[str], reading: Row | None) -> None:
        """`reading` has the flags that gave the fresh labels, unless each had its own."""
        folder, used, stored = self.folder, verdict.used, self._in_use()
        record = folder.labelling(self.number)
        rows = record.get("labels") or [
            {"folder": str(self._folder_of(index).relative_to(folder.path)), "reading": reading}
            for index in range(len(self._asked))
        ]
        labelled = {index: stored.get(index) for index in used}
        labelled |= {index: self._as_label(index, used[index][0]) for index in verdict.fresh}
        for index in verdict.fresh:
            if side := rows[index].get("split"):  # no frame ever changes sides
                labelled[index].info["split"] = side
        others = labels_in_use(folder, (n for n in folder.closed_rounds() if n != self.number))
        assign_sides(labelled.values(), others, self.config.valid_fraction)
        for index in sorted(verdict.read_now):
            self._report(index, rows[index].get("failure"), verdict.failures.get(index))
            rows[index]["failure"] = verdict.failures.get(index)
        for index in verdict.fresh:
            rows[index] |= {
                "split": labelled[index].info["split"],
                "force_rmse": surprise_of(*used[index]).force_rmse,
                "reading": rows[index]["reading"] if reading is None else reading,
            }
        errors = errors_before_training(list(used.values()), self._fitted_elements(others))
        if verdict.fresh:
            logger.info(
                f"Round {self.number}: {len(verdict.fresh)} new labels. Before training on them, "
                f"the round's force RMSE is {1e3 * errors['new_rmse_f']:.1f} meV/Å"
            )
        if verdict.fresh or stored.keys() != used.keys():
            folder.set_aside_trainings(folder.rounds_begun())
        accepted = list(dict.fromkeys([*record.get("accepted", ()), *accepted]))
        write_atoms(self.path / files.LABELLED, labelled.values())
        write_record(self.path / files.LABELLING, errors | {"labels": rows, "accepted": accepted})

    def _report(self, index: int, before: str | None, now: str | None) -> None:
        """Of a change in why a result is left out."""
        said, folder = self.session.log.warnings.scopes, self._folder_of(index)
        if before and before != now:
            said.pop(left_out_warning(folder, before), None)
        if now and left_out_warning(folder, now) not in said:
            logger.warning(left_out_warning(folder, now))

    def _fitted_elements(self, others: list[Atoms]) -> set[int]:
        """With --offset_per_file, each round has an offset of its own."""
        earlier = (atoms for atoms in others if atoms.info.get("round", 0) < self.number)
        elements = {number for atoms in earlier for number in atoms.numbers.tolist()}
        return set() if self.config.offset_per_file else elements


def _with_predictions(predictions: Predictions) -> list[tuple[Frame, Atoms]]:
    return list(zip(predictions.frames, predictions.atoms, strict=True))
