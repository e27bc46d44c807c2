"""A round's second phase: which results become labels, when it closes and whenever more come."""

import dataclasses
import itertools
import time
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ase import Atoms

from mpi_train.config.accept import Doubts
from mpi_train.console import logger
from mpi_train.errors import InputError, RunError, StoppedEarly
from mpi_train.files import write_json
from mpi_train.inference.prediction import Predictions
from mpi_train.liveness import excused_wait
from mpi_train.records import Frame
from mpi_train.startup.labels.offsets import OFFSET_MEND
from mpi_train.tables import Row
from mpi_train.workflows.learn import folder as files
from mpi_train.workflows.learn.frames import (
    assign_sides,
    label_of,
    labelled_atoms,
    labels_in_use,
    read_atoms,
    write_atoms,
)
from mpi_train.workflows.learn.labeller import Labeller
from mpi_train.workflows.learn.results import (
    NoLabel,
    has_ended_badly,
    later_stage_in,
    left_out_warning,
    reading_of,
    result_left_in,
    with_reading,
)
from mpi_train.workflows.learn.round import Round
from mpi_train.workflows.learn.surprises import (
    Judged,
    absurd_offset,
    absurdities,
    errors_before_training,
    surprise_of,
)
from mpi_train.workflows.learn.trainings import Trainings

POLL_SECONDS = 0.1
Results = dict[int, Frame | NoLabel]  # by the index of the structure in its round


class Verdict(NamedTuple):
    """What is made of a round's results, by index."""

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
class Labelling(Round):
    trainings: Trainings

    def label(self) -> None:
        world = self.session.world
        self.session.watchdog.activity = f"the labelling of round {self.number}"
        labeller = world.on_root(self._labeller)

        def poll() -> bool:
            assert labeller is not None
            if reason := self.session.stop.reason:
                raise StoppedEarly.by(reason, labeller.left_running())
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
            is_fresh = (index in results and index not in failures for index in labels)
            with_energy = itertools.compress(then, (own.energy is not None for own, _ in earlier))
            return absurd_offset(list(itertools.compress(now, is_fresh)), list(with_energy))

        offset = world.from_root(judge)
        return Verdict(dict(zip(labels, new, strict=True)), set(results), failures, offset)

    def _reviewed(self, verdict: Verdict) -> list[str]:
        """Raises InputError as `train` would. Returns the names of the accepted doubts."""
        if not self.session.world.any(bool(verdict.fresh)):
            return []
        new = [self._as_label(index, verdict.labels[index][0]) for index in verdict.fresh]
        accepted = self.trainings.review_round(self.number, self.model, new)
        # The review needs like structures, or a skilled model. A small round may have neither.
        is_known = not {"energy_offsets", "mixed_settings"}.isdisjoint(accepted)
        matters = self.config.include_energy and not self.config.offset_per_file
        if verdict.offset and matters and not is_known:
            doubts = Doubts(self.trainings.config_for(self.number, self.model).accept, accepted)
            with self.session.log.warnings.about("run"):
                doubts.refuse("energy_offsets", verdict.offset, OFFSET_MEND)
        return accepted

    # The rest runs on the root alone.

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

    @cached_property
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
        fresh = {index: self._as_label(index, used[index][0]) for index in verdict.fresh}
        labelled = {index: fresh[index] if index in fresh else stored[index] for index in used}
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
        write_json(self.path / files.LABELLING, errors | {"labels": rows, "accepted": accepted})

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


def _with_predictions(predictions: Predictions) -> list[Judged]:
    return list(zip(predictions.frames, predictions.atoms, strict=True))
