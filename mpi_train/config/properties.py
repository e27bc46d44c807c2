"""The options of `properties`."""

from dataclasses import dataclass

from mpi_train.config.option import check_values, option
from mpi_train.config.predict import PredictOptions
from mpi_train.config.train import DEFAULT_MODEL
from mpi_train.errors import InputError

# What follows the relaxation, the longest first.
CALCULATIONS = ("hot_run", "vacancies", "elastic_tensor", "equation_of_state", "phonons")


@dataclass(frozen=True, kw_only=True)
class PropertiesFiles:
    """Models and structures"""

    load_model_path: tuple[str, ...] = option(
        (),
        "Checkpoints, run folders or releases, to be set side by side. A committee's folder gives "
        "its members' mean and spread.",
        path="input",
    )
    structure_path: tuple[str, ...] = option(
        (), "Files, folders or globs with the structures. Unit cells are enough.", path="input"
    )
    output: str = option(
        "properties", "The folder for properties.html and properties.json.", path="output_folder"
    )
    show_start: bool = option(True, "Also show the model that each fine-tuning started from.")
    reference: tuple[str, ...] = option(
        (),
        "Your own values to compare with, in the page's units, as in a=3.17 C44=109 "
        "vacancy_Mo=2.7. With several structures, put the file's name or the formula first, as "
        "in Mo:C44=109.",
    )


@dataclass(frozen=True, kw_only=True)
class CalculationOptions:
    """Calculations"""

    skip: tuple[str, ...] = option(
        (), f"Leave out any of: {', '.join(CALCULATIONS)}.", choices=CALCULATIONS
    )
    fmax: float = option(
        5e-4,
        "A relaxation ends when no force is larger, in eV/Å. A vacancy's ends at ten times that.",
        above=0,
    )
    relax_steps: int = option(500, "A relaxation that needs more steps has failed.", at_least=1)
    supercell_width: float = option(
        10.0,
        "For phonons, vacancies and the hot run, the cell is repeated until it is this wide, in Å.",
        above=0,
        at_most=100,
    )
    temperature: float = option(1000.0, "Of the hot run, in K.", above=0)
    md_steps: int = option(500, "Steps of the hot run.", at_least=20)
    seed: int = option(0, "Of the hot run's first velocities.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class PropertiesConfig(PropertiesFiles, CalculationOptions, PredictOptions):
    """Compare models by lattice, elastic constants, phonons, vacancies and a hot run."""

    def __post_init__(self) -> None:
        check_values(self)
        self.check_kernels()
        if not self.load_model_path:
            raise InputError(
                "properties needs --load_model_path: a run folder, a checkpoint, or "
                f"{DEFAULT_MODEL} for MatterSim's release."
            )
        if not self.structure_path:
            raise InputError("properties needs --structure_path, such as a POSCAR or a CIF file.")
