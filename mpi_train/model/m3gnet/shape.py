"""The sizes that define an M3GNet, under the names of MatterSim's `model_args`."""

from dataclasses import dataclass

MAX_BASIS_SIZE = 4  # MatterSim tabulates four Bessel orders, roots and Legendre degrees


@dataclass(frozen=True)
class ModelShape:
    """The defaults are those of MatterSim 1M."""

    units: int = 128
    num_blocks: int = 3
    max_n: int = 4
    max_l: int = 4
    max_z: int = 94
    cutoff: float = 5.0  # Å
    threebody_cutoff: float = 4.0  # Å

    @property
    def channels(self) -> int:
        """Of the three-body tensor."""
        return self.max_n * self.max_l
