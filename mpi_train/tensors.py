"""What a device receives and returns for one pass over some structures."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Graphs(NamedTuple):
    """Structures joined into one graph. Every index map is built on the host."""

    numbers: Tensor  # [atoms], atomic numbers
    structure: Tensor  # [atoms], the structure that an atom belongs to
    centre: Tensor  # [edges], ascending
    neighbour: Tensor  # [edges]
    near: Tensor  # [near edges], the edges within the three-body cutoff, ascending
    near_centre: Tensor  # [near edges], centre[near]
    vector: Tensor  # [edges, 3], Å, from the centre to the neighbour's image
    inverse_volume: Tensor  # [structures], 1/Å³; 0 without a cell


class Targets(NamedTuple):
    """All labels as one vector: energies, then force components, then stress components."""

    values: Tensor  # [entries], eV/atom less the reference energies, eV/Å, GPa; 0 where absent
    unit: Tensor  # [entries], the factor from a Prediction's units to those of `values`
    weight: Tensor  # [entries], the frame's weight for that label
    to_virial: Tensor  # [entries], from GPa² to (eV/atom)² for six stress components; else 0
    present: Tensor  # [3, entries], 1 where the entry counts in the errors of that row's kind
    coefficient: Tensor  # [entries], its kind's loss ratio over its count in all ranks' batch


class Batch(NamedTuple):
    graphs: Graphs
    targets: Targets


class Prediction(NamedTuple):
    energy: Tensor  # [structures], eV, without the reference energies
    forces: Tensor  # [atoms, 3], eV/Å
    stress: Tensor  # [structures, 3, 3], eV/Å³, ASE's sign


class Predictor(Protocol):
    """A way to evaluate a model. With `train`, results lead back to the parameters in autograd."""

    @property
    def backend(self) -> str:
        """Its name, as --kernels has it, or "plain"."""

    def __call__(self, graphs: Graphs, *, train: bool) -> Prediction: ...
