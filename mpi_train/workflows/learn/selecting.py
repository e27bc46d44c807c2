"""A round's first phase: dynamics, and the choice of its doubtful, new frames for labelling."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms

from mpi_train.config.predict import SelectOptions
from mpi_train.console import logger
from mpi_train.errors import RunError
from mpi_train.files import write_json
from mpi_train.inference.committee import find_models, spread_factor
from mpi_train.inference.prediction import Predictions
from mpi_train.inference.selection import SelectedSet, Signature, signatures_of
from mpi_train.simulation.structures import frame_of
from mpi_train.workflows.learn import folder as files
from mpi_train.workflows.learn.exploration import MdRun, Trajectory, explore
from mpi_train.workflows.learn.frames import read_atoms, write_atoms
from mpi_train.workflows.learn.round import Round

FAR = 1.0  # Å. Surroundings that differ by more are all equally new.
LARGEST_SPREAD = 10.0  # eV/Å. Beyond it, no member's dynamics meant anything.


class Assessment(NamedTuple):
    """Of one frame. The spreads are raw, in eV/Å, and None for a single model."""

    signature: Signature
    force_spread: float | None
    max_force_spread: float | None


class Selecting(Round):
    def select(self, runs: Sequence[MdRun]) -> bool:
        """Explores, and writes the frames to label. False, with nothing written, if none is."""
        world, config = self.session.world, self.config
        self.session.watchdog.activity = f"the dynamics of round {self.number}"
        logger.info(f"Round {self.number}: {len(runs)} runs of {config.md_steps} steps")
        ends = world.from_root(self._md_ends)
        trajectories = explore(self.session, self._models, runs, ends, config, self.number)
        frames = (frame_of(atoms, "dynamics") for own in trajectories for _, atoms in own.frames)
        candidates = self._predicted(frames, assess)
        known = self._predicted(world.on_root(self._earlier_frames) or (), assess)
        return world.from_root(lambda: self._choose(runs, trajectories, candidates, known))

    # The rest runs on the root alone.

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
        write_json(
            self.path / files.SELECTION, counts | {"explosions": explosions, "frames": frames}
        )
        return True


def assess(predictions: Predictions) -> list[Assessment]:
    return [
        Assessment(signature, atoms.info.get("force_spread"), atoms.info.get("max_force_spread"))
        for signature, atoms in zip(signatures_of(predictions), predictions.atoms, strict=True)
    ]


def doubtful(candidates: Sequence[Assessment], least_spread: float) -> list[int]:
    return [
        index
        for index, (_, _, spread) in enumerate(candidates)
        if spread is None or least_spread <= spread <= LARGEST_SPREAD
    ]


def choose(
    candidates: Sequence[Assessment], labelled: Iterable[Signature], count: int
) -> list[int]:
    """Again and again, the largest product of spread and distance to all that is known by then."""
    distances = np.full(len(candidates), FAR)
    spreads = np.array([own.max_force_spread or 1.0 for own in candidates])

    def add(signatures: Iterable[Signature]) -> None:
        known = SelectedSet()
        for signature in signatures:
            known.add(signature)
        gaps = [known.distance_to(own.signature) for own in candidates]
        np.minimum(distances, gaps, out=distances)

    add(labelled)
    chosen: list[int] = []
    while len(chosen) < count and (is_new := distances >= SelectOptions.select_distance).any():
        chosen.append(int(np.where(is_new, spreads * distances, -math.inf).argmax()))
        add([candidates[chosen[-1]].signature])
    return chosen
