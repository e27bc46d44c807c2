"""What training and prediction need of a potential. Nothing outside `model` knows more of one."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from ase.data import chemical_symbols
from torch import Tensor, nn

from mpi_train.config.accept import Doubts
from mpi_train.config.nep import NepOptions
from mpi_train.config.option import fields_of
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.errors import InputError
from mpi_train.kernels.tape import Step, Tensors
from mpi_train.model.record import TrainingRecord, require_seen_elements
from mpi_train.records import Floats, Integers
from mpi_train.tensors import Graphs, Prediction, Predictor

Same = TypeVar("Same")
# "scale" and "shift" are optional tables [max_z + 1], in eV. With them, an atom's energy is
# scale[Z] * readout + shift[Z].
Part = Literal["body", "readout", "scale", "shift"]
SHAPE_OPTIONS = ("units", "num_blocks", "cutoff", "threebody_cutoff", *fields_of(NepOptions))


class Shape(Protocol):
    """A frozen dataclass of a model's sizes. One that an option sets has that option's name."""

    @property
    def cutoff(self) -> float:
        """Å, of the edges."""

    @property
    def threebody_cutoff(self) -> float:
        """Å, of `Graphs.near`."""

    @property
    def max_z(self) -> int:
        """The highest atomic number."""


class Role(NamedTuple):
    """What a parameter is for. Its name means nothing outside its model."""

    part: Part = "body"
    # Counted from the input, and never falling from one parameter to the next. --freeze_blocks
    # holds the body's first ones, and each one's gradients cross the link together.
    block: int = 0
    is_matrix: bool = False  # its last two axes are a layer's outputs and inputs
    reads_basis: bool = False  # whose values are small, so that these weights are large
    linear_row: int | None = None  # of an output layer: the row that the readout is linear in


class LayerRun(NamedTuple):
    """Either function ends it. What it gave may then be overwritten by the next run."""

    outputs: Tensors
    pull_back: Callable[[Tensors], Tensors]  # from the outputs' adjoints to the inputs'
    discard: Callable[[], None] = lambda: None


class Layers(NamedTuple):
    """A model one round of messages at a time, for structures that are predicted in parts.

    `run(number, graphs, inputs)` computes one. The first takes the edge vectors, and the last gives
    the atoms' energies [atoms, 1] in eV, without any shift. A local potential has just one.

    Between layers go the atoms' features [atoms, width], the edges' [edges, width], and then any
    tensors that the first gives and the others pass on. The edges' may be overwritten, as may
    their adjoint.
    """

    run: Callable[[int, Graphs, Tensors], LayerRun]
    depth: int = 1  # their number
    units: int = 0  # of the features
    width: int = 0  # the units, and perhaps columns of zeros


class Ghosts(NamedTuple):
    """Atoms whose edges another rank computes. They add nothing to this rank's prediction."""

    is_own: Tensor  # [atoms], 1 or 0
    exchange: Step  # fills in their features between layers, and keeps nothing from sweep to sweep


@runtime_checkable
class PartialPredictor(Predictor, Protocol):
    """One that can train on a part of a structure. With any other, ranks take whole ones."""

    @property
    def exchanged_units(self) -> int:
        """The leading columns of the atoms' features. The others are zeros."""

    def __call__(
        self, graphs: Graphs, *, train: bool, ghosts: Ghosts | None = None
    ) -> Prediction: ...


class Trainable(Protocol):
    """All that an optimizer knows of a model."""

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """As any torch module has it."""

    def roles(self) -> dict[str, Role]:
        """Of all parameters, by name."""


class Potential(Trainable, Protocol):
    """A torch module that can be copied. A new or loaded one is on the CPU, in float64."""

    record: TrainingRecord
    # [max_z + 1], eV. They stay on the host in float64, because float32 resolves an all-electron
    # total energy to no better than a few meV.
    reference_energies: Floats
    cpu_pass_edges: int  # what a pass costs a CPU whatever its size, in edges

    @property
    def shape(self) -> Shape: ...

    @property
    def description(self) -> str:
        """Its kind and size, for the log."""

    @property
    def citations(self) -> tuple[str, ...]:
        """Keys of training/references.bib, for its architecture."""

    @classmethod
    def blank(cls: type[Same], config: TrainConfig) -> Same:
        """Of the shape that the options ask for, with weights that mean nothing yet."""

    def suited_to(self: Same, train: Subset, sample: Subset, config: TrainConfig) -> Same:
        """A blank or loaded one, with what it takes from the data. Predictions do not change."""

    def with_new_weights(self: Same, sample: Subset, seed: int) -> Same:
        """Another of this shape, to be trained from scratch on frames like `sample`."""

    @classmethod
    def from_checkpoint(cls: type[Same], checkpoint: Any, name: str) -> Same:
        """Raises an InputError that begins with `name` for what holds no whole model."""

    def as_checkpoint(self) -> dict[str, Any]:
        """The content of its file, with its record and references: tensors and plain values."""

    def predictor(
        self, device: Device, precision: Precision = FULL_PRECISION, kernels: str = "auto"
    ) -> Predictor:
        """The fastest right way to evaluate it, or the one named. It is on `device` already."""

    def layers(self, predictor: Predictor) -> Layers:
        """With the kernels of one of its predictors. They serve until the weights change."""

    def values_in_training(self) -> int:
        """What a training pass holds at its peak, in values per edge."""

    def values_in_prediction(self, predictor: Predictor) -> int:
        """Likewise, for all layers of a prediction."""

    def fit_isolated_atoms(
        self, numbers: Integers, energies: Floats, held: list[Subset], tolerance: float
    ) -> None:
        """Changes the readout to give lone atoms these energies, in eV, as far as it can.

        The atoms of the `held` frames keep theirs.
        """

    def to(self: Same, *args: Any, **kwargs: Any) -> Same:
        """In place, as any torch module has it."""


def parameters_of(model: Trainable, part: Part | None = None) -> list[nn.Parameter]:
    """Those of one part, or all."""
    roles = model.roles()
    return [own for name, own in model.named_parameters() if part in (None, roles[name].part)]


def dtype_of(model: Trainable) -> torch.dtype:
    return next(model.named_parameters())[1].dtype


def require_known_elements(
    model: Potential, numbers: Integers, subject: str, doubts: Doubts
) -> None:
    """Refuses those beyond its table, and those that it never saw. `subject` has the atoms."""
    max_z = model.shape.max_z
    if len(unknown := numbers[(numbers < 1) | (numbers > max_z)]):
        raise InputError(
            f"{subject} has {chemical_symbols[unknown[0]]}, but the model knows only the "
            f"elements from H to {chemical_symbols[max_z]}."
        )
    require_seen_elements(model.record, numbers, subject, doubts)


def given_shape(config: TrainConfig) -> dict[str, Any]:
    """The options for a model's shape that have a value."""
    values = {name: getattr(config, name) for name in SHAPE_OPTIONS}
    return {name: value for name, value in values.items() if value not in (None, ())}
