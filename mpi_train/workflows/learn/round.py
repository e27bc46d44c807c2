"""What a round's phases share. Each is collective, and ends by writing its record."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from mpi_train.config.learn import LearnConfig
from mpi_train.inference.prediction import NamedModel, Predictions, load_models, predict
from mpi_train.records import Frame
from mpi_train.session import Session
from mpi_train.workflows.learn.exploration import read_for_learning
from mpi_train.workflows.learn.folder import LearnFolder
from mpi_train.workflows.learn.frames import label_of, labels_in_use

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

    @functools.cached_property
    def _models(self) -> list[NamedModel]:
        return load_models(self.session.world, [self.model], read_for_learning)

    def _predicted(self, frames: Iterable[Frame], convert: Callable[[Predictions], Any]) -> list:
        """What `convert` makes of the predictions. Empty except on the root."""
        session, found = self.session, list[Any]()
        device = session.device_for(self.config)
        options = dataclasses.replace(self.config, skip_bad_frames=False)  # each needs its result
        predict(session.world, device, self._models, frames, options, found.extend, convert)
        return found

    def _earlier_frames(self) -> list[Frame]:
        """The latest labels of the rounds before, on the root alone."""
        frames = map(label_of, labels_in_use(self.folder, range(self.number)))
        usable = [own for own in frames if own.forces is not None and len(own.numbers) > 1]
        return usable[-MOST_COMPARED:]
