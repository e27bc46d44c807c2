"""Labelling one structure at a time with a model, or with the mean of several."""

import copy
from collections.abc import Callable, Sequence

from ase import Atoms

from mpi_train.config.hardware import HardwareOptions
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.devices.device import Device
from mpi_train.inference.placement import evaluator_on
from mpi_train.inference.prediction import NamedModel
from mpi_train.inference.prediction_file import annotate
from mpi_train.liveness import note_advance
from mpi_train.simulation.structures import frame_of
from mpi_train.stop_signals import StopRequest

Label = Callable[[Atoms], Atoms]  # gives a copy with results; InputError if atoms overlap


class Teacher:
    """A `Label` on this rank alone, stamped as `predict` stamps. A signal raises StoppedEarly."""

    def __init__(
        self,
        models: Sequence[NamedModel],
        device: Device,
        options: HardwareOptions,
        stop: StopRequest,
    ) -> None:
        self.name, self._stop = "; ".join(name for name, _ in models), stop
        self._evaluators = [evaluator_on(device, copy.deepcopy(own), options) for _, own in models]

    def __call__(self, atoms: Atoms) -> Atoms:
        self._stop.raise_if_signalled()
        note_advance()
        frame = frame_of(atoms, "A generated structure")
        cutoffs = {own.model.shape.cutoff for own in self._evaluators}
        graphs = {cutoff: Subset.whole(dataset_from_frames([frame], cutoff)) for cutoff in cutoffs}
        by_model = [own.predict(graphs[own.model.shape.cutoff]) for own in self._evaluators]
        return annotate([frame], by_model, self.name)[0]
