"""The sizes that define a NEP4."""

from dataclasses import dataclass

from mpi_train.config.nep import HEAVIEST_TYPE


@dataclass(frozen=True)
class NepShape:
    """Pairs are (radial, angular), as in nep.in."""

    types: tuple[str, ...] = ()  # elements, in the file's order
    cutoff: float = 6.0  # Å
    threebody_cutoff: float = 4.0  # Å
    n_max: tuple[int, ...] = (4, 8)
    basis_size: tuple[int, ...] = (8, 8)
    l_max: tuple[int, ...] = (4, 2, 0)  # then 2 with the four-body block, and 1 with the five-body
    units: int = 30  # neurons
    zbl: float = 0.0  # Å, where the repulsion ends; 0 without one
    zbl_inner: float = 0.0  # Å, where it begins to fade
    # NEP4 has one bias for all types, so a constant neuron carries each type's reference energy.
    has_reference_neuron: bool = False
    max_z: int = HEAVIEST_TYPE

    @property
    def blocks(self) -> int:
        """Of angular descriptors."""
        return self.l_max[0] + sum(map(bool, self.l_max[1:]))

    @property
    def descriptors(self) -> int:
        return self.n_max[0] + 1 + (self.n_max[1] + 1) * self.blocks

    @property
    def trained_units(self) -> int:
        return self.units - self.has_reference_neuron
