"""A round up to its labels. Each phase is collective, and ends by writing its record."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ase import Atoms

from mpi_train.config.hardware import HardwareOptions
from mpi_train.config.learn import LearnConfig
from mpi_train.config.predict import PredictOptions
from mpi_train.config.values import fields_of
from mpi_train.console import logger
from mpi_train.data.readers import ReadNotes, read_frames
from mpi_train.errors import RunError, StoppedEarly
from mpi_train.evaluation.committee import find_models, spread_factor
from mpi_train.evaluation.prediction import NamedModel, Predictions, Totals, load_models, predict
from mpi_train.evaluation.prediction_file import error_sums
from mpi_train.learning import folder as files
from mpi_train.learning.choice import Assessment, assess, choose, doubtful
from mpi_train.learning.exploration import MdRun, Trajectory, explore
from mpi_train.learning.folder import LearnFolder, write_record
from mpi_train.learning.frames import (
    assign_sides,
    frame_of,
    labelled_atoms,
    read_atoms,
    write_atoms,
)
from mpi_train.learning.labeller import Labeller
from mpi_train.learning.results import NoLabel, absurdities, surprise_of
from mpi_train.liveness import excused_wait
from mpi_train.records import Frame
from mpi_train.session import Session
from mpi_train.tables import Row

POLL_SECONDS = 0.1
MOST_COMPARED = 500  # labelled frames, the latest, that candidates and new labels are set against


@dataclasses.dataclass
class Round:
    session: Session
    config: LearnConfig
    folder: LearnFolder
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
        results = sorted(labeller.results.items()) if labeller else []
        labels = {index: own for index, own in results if isinstance(own, Frame)}
        new = self._predicted(labels.values(), _with_predictions)
        earlier = self._predicted(world.on_root(self._earlier_frames) or (), _with_predictions)
        judged = dict(zip(labels, new, strict=True))
        world.each(lambda: self._close(labeller, judged, earlier) if labeller else None)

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

    def _earlier_files(self) -> list[Path]:
        paths = (self.folder.round(number) / files.LABELLED for number in range(self.number))
        return [path for path in paths if path.exists()]

    def _earlier_frames(self) -> list[Frame]:
        frames = read_frames(self._earlier_files(), self._options, ReadNotes())
        usable = [own for own in frames if own.forces is not None and not own.isolated_atom]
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
            logger.warning(
                f"A run of {own['structure']} at {own['temperature']:g} K exploded, and is used up "
                f"to there. {own['reason']}"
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
        structures = read_atoms(self.path / files.SELECTED)
        logger.info(f"Round {self.number}: labelling {len(structures)} structures")
        return Labeller(self.path / files.LABELS, structures, self.config)

    def _close(
        self,
        labeller: Labeller,
        new: dict[int, tuple[Frame, Atoms]],
        earlier: list[tuple[Frame, Atoms]],
    ) -> None:
        surprises = {index: surprise_of(*own) for index, own in new.items()}
        known = [surprise_of(*own) for own in earlier]
        reasons = absurdities(list(surprises.values()), known, self.config.accept)
        failures = {i: str(own) for i, own in labeller.results.items() if isinstance(own, NoLabel)}
        for index, reason in zip(surprises, reasons, strict=True):
            if reason:
                failures[index] = reason
                logger.warning(f"{labeller.folders[index]} is left out. {reason}")
        used = {index: own for index, own in new.items() if index not in failures}
        if not used:
            labeller.allow_retry()
            raise RunError(
                f"Round {self.number} gave no label that can be used. In {labeller.folders[0]}: "
                f"{failures[0]}\nMend that, and repeat the command. It reads these results again, "
                "and labels anew only what failed or still cannot be read."
            )
        labelled = {index: labelled_atoms(frame) for index, (frame, _) in used.items()}
        before = [atoms for path in self._earlier_files() for atoms in read_atoms(path)]
        assign_sides(labelled.values(), before, self.config.valid_fraction)
        rows = []
        for index, folder in enumerate(labeller.folders):
            row: Row = {"folder": str(folder.relative_to(self.folder.path))}
            if index in labelled:
                labelled[index].info |= {"round": self.number, "label_folder": row["folder"]}
                row["split"] = labelled[index].info["split"]
                row["force_rmse"] = surprises[index].force_rmse
            rows.append(row | {"failure": failures.get(index)})
        frames, predicted = zip(*used.values(), strict=True)
        errors = Totals(len(used), [], *error_sums(frames, predicted)).errors()
        errors = {f"new_{key}": value for key, value in errors.items() if key != "loss"}
        logger.info(
            f"Round {self.number}: {len(used)} new labels. Before training on them, their force "
            f"RMSE is {1e3 * errors['new_rmse_f']:.1f} meV/Å"
        )
        write_atoms(self.path / files.LABELLED, labelled.values())
        write_record(self.path / files.LABELLING, errors | {"labels": rows})


def _with_predictions(predictions: Predictions) -> list[tuple[Frame, Atoms]]:
    return list(zip(predictions.frames, predictions.atoms, strict=True))
