"""The options of `predict`."""

from dataclasses import dataclass

from mpi_train.config.accept import AcceptOptions
from mpi_train.config.given import RemembersGiven
from mpi_train.config.hardware import HardwareOptions
from mpi_train.config.option import check_values, option
from mpi_train.config.reading import ReadOptions
from mpi_train.config.train import DEFAULT_MODEL
from mpi_train.errors import InputError


@dataclass(frozen=True, kw_only=True)
class PredictFiles:
    """Files"""

    load_model_path: tuple[str, ...] = option(
        (),
        "Checkpoints or run folders. Several, or a committee's folder, give their mean and spread. "
        f"Default: {DEFAULT_MODEL}, but only where no model of your own is near.",
        path="input",
    )
    data_path: tuple[str, ...] = option(
        (), "Files, folders or globs with the structures.", path="input"
    )
    output: str = option("predictions.xyz", "The extended XYZ file to write.", path="output_file")
    per_atom: bool = option(False, "Also write each atom's `energies` and `stresses`.")


@dataclass(frozen=True, kw_only=True)
class SelectOptions:
    """Active learning"""

    select: int | None = option(
        None,
        "Write only this many structures, those with the most uncertain atoms, ready for DFT.",
        at_least=1,
    )
    select_distance: float = option(
        0.03,
        "Skip a structure if its most uncertain atom has the same neighbour distances as an atom "
        "in a selected one, within this RMS in Å.",
        at_least=0,
    )


@dataclass(frozen=True, kw_only=True)
class PredictOptions(ReadOptions, AcceptOptions, HardwareOptions):
    """Those that predicting shares with training."""


@dataclass(frozen=True, kw_only=True)
class PredictConfig(PredictFiles, SelectOptions, PredictOptions, RemembersGiven):
    """Predict energies, forces and stress, and print errors where the data has labels."""

    def __post_init__(self, _fallbacks: object) -> None:
        check_values(self)
        self.check_kernels()
        if not self.data_path:
            raise InputError("predict needs --data_path, the structures to predict.")
        if self.select and self.per_atom:
            raise InputError("--per_atom has no effect with --select, which writes no results.")
        if not self.select and self.select_distance != SelectOptions.select_distance:
            raise InputError("--select_distance has no effect without --select.")
