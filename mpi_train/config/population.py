"""Options of a population: tuned settings, a committee, or the individuals of SNES."""

from dataclasses import dataclass

from mpi_train.config.option import option
from mpi_train.errors import InputError

DEFAULT_MEMBERS = 4
DEFAULT_MEMBER_NOISE = 0.2
DEFAULT_INDIVIDUALS = 50  # NEP's
MOST_MEMBERS, MOST_INDIVIDUALS = 1000, 100_000
NEEDED_BY_OPTION = {
    "pbt_interval": "--population_mode pbt",
    "pbt_lr_range": "--population_mode pbt",
    "resample": "--population_mode committee",
    "member_noise": "--population_mode committee",
    "snes_sigma": "--optimizer snes",
}


@dataclass(frozen=True, kw_only=True)
class PopulationOptions:
    """Populations"""

    population: int | None = option(
        None,
        f"Members, on any number of ranks. Default: {DEFAULT_MEMBERS} with --population_mode, "
        f"and {DEFAULT_INDIVIDUALS} individuals with --optimizer snes.",
        at_least=1,
        at_most=MOST_INDIVIDUALS,
    )
    population_mode: str | None = option(
        None,
        "pbt tunes the learning rate and loss weights as it trains. A committee's spread shows "
        "where the model is unsure.",
        choices=("pbt", "committee"),
    )
    pbt_interval: int | None = option(
        None,
        "Epochs between replacements. Default: those of 500 steps, at most a tenth of the run.",
        at_least=1,
    )
    pbt_lr_range: float | None = option(
        None,
        "Members' first learning rates are within this factor of --lr. Default: 2 for two members, "
        "4 for three, and 8 for more.",
        at_least=1,
    )
    resample: bool | None = option(
        None,
        "Each member of a committee draws its frames with replacement. Default: on, but off "
        "from scratch, where the initial weights differ.",
    )
    member_noise: float | None = option(
        None,
        "Members that share a start get noise that moves the forces by this part of their error. "
        f"Default: {DEFAULT_MEMBER_NOISE}.",
        at_least=0,
    )
    snes_sigma: float = option(
        0.1, "The individuals' first spread, relative to the parameters' size.", above=0
    )

    def check_population(self, is_snes: bool) -> None:
        mode = self.population_mode
        if (is_snes or mode) and self.population == 1:
            raise InputError(f"{mode or 'snes'} needs a --population of at least 2.")
        if mode and (self.population or 0) > MOST_MEMBERS:
            raise InputError(
                f"--population must be at most {MOST_MEMBERS:,} with --population_mode, but is "
                f"{self.population}. Each member costs as much as a single run."
            )
        if not (is_snes or mode) and (self.population or 1) > 1:
            raise InputError(
                "--population needs a purpose. Add --population_mode pbt to tune the settings, "
                "--population_mode committee for uncertainties, or --optimizer snes."
            )
        chosen = "--optimizer snes" if is_snes else f"--population_mode {mode}"
        for name, needed in NEEDED_BY_OPTION.items():
            if getattr(self, name) != getattr(PopulationOptions, name) and chosen != needed:
                raise InputError(f"--{name} has no effect without {needed}.")
