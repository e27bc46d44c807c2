"""The options of `learn`."""

import math
from dataclasses import dataclass

from mpi_train.config.option import check_values, option
from mpi_train.config.population import MOST_MEMBERS
from mpi_train.config.predict import PredictOptions
from mpi_train.config.run import STALL_TIMEOUT
from mpi_train.config.train import DEFAULT_MODEL, SpeedOptions
from mpi_train.config.updates import ForgettingOptions, LossOptions, UpdateOptions
from mpi_train.errors import InputError

DEFAULT_LEARNING_MEMBERS = 3
FEWEST_MD_RUNS = 4


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """Rounds"""

    structure_path: tuple[str, ...] = option((), "Where the dynamics starts.", path="input")
    load_model_path: str = option(DEFAULT_MODEL, "The first model or committee.", path="input")
    train_data_path: tuple[str, ...] = option((), "Labels that you have already.", path="input")
    valid_data_path: tuple[str, ...] = option((), "Likewise, for validation.", path="input")
    save_path: str = option("results", "The run folder.", path="output_folder")
    rounds: int = option(4, "Raise it to continue.", at_least=1)
    labels_per_round: int = option(10, "At most.", at_least=1, at_most=100_000)
    target_error: float = option(
        0.01, "A frame is doubtful if an atom's calibrated spread is larger, in eV/Å.", at_least=0
    )
    valid_fraction: float = option(0.1, "Of the labels.", above=0, at_most=0.5)
    offset_per_file: bool = option(False, "As in `train`. Each round counts as one file.")
    population: int | None = option(
        None,
        f"Members. Default: {DEFAULT_LEARNING_MEMBERS}, or the first committee's.",
        at_least=2,
        at_most=MOST_MEMBERS,
    )
    epochs: int = option(8, "Of the committee, per round.", at_least=1)
    final_epochs: int = option(50, "Of its best member, after the last round.", at_least=0)
    max_time: float | None = option(None, "Stop after this long.", duration=True, above=0)
    stall_timeout: float = option(STALL_TIMEOUT, "As in `train`.", duration=True, at_least=1)


@dataclass(frozen=True, kw_only=True)
class ExplorationOptions:
    """Exploration"""

    temperature: tuple[str, ...] = option((), "One or more, in K.")
    pressure: tuple[str, ...] = option((), "One or more, in GPa. Default: a fixed cell.")
    md_runs: int | None = option(
        None,
        f"Ranks share them. Default: one per structure and condition, at least {FEWEST_MD_RUNS}.",
        at_least=1,
        at_most=100_000,
    )
    md_steps: int = option(200, "Per run and round.", at_least=1)
    time_step: float | None = option(None, "In fs. Default: 0.5 to 2, by mass.", above=0)

    @property
    def temperatures(self) -> list[float]:
        return _numbers(self.temperature, "--temperature", "K")

    @property
    def pressures(self) -> list[float]:
        return _numbers(self.pressure, "--pressure", "GPa")


@dataclass(frozen=True, kw_only=True)
class LabellerOptions:
    """Labeller"""

    label_command: str | None = option(None, "A shell command, run in each structure's folder.")
    label_jobs: int = option(1, "How many run at once.", at_least=1, at_most=1000)
    label_timeout: float | None = option(
        None, "End one after this long. Default: never.", duration=True, above=0
    )
    label_file: str | None = option(None, "Its result's name. Default: found by content.")


@dataclass(frozen=True, kw_only=True)
class LearnConfig(
    LoopOptions,
    ExplorationOptions,
    LabellerOptions,
    PredictOptions,
    LossOptions,
    UpdateOptions,
    ForgettingOptions,
    SpeedOptions,
):
    """Explore by dynamics, have doubtful frames labelled, and train on them, round by round."""

    def __post_init__(self) -> None:
        check_values(self)
        needed = {
            "structure_path": "such as a POSCAR",
            "label_command": "which labels structure.xyz or POSCAR in the folder where it runs",
            "temperature": "in K. Choose it somewhat above that of your own simulations",
        }
        for name, hint in needed.items():
            if not getattr(self, name):
                raise InputError(f"learn needs --{name}, {hint}.")
        if min(self.temperatures) <= 0:
            raise InputError(f"--temperature must be above 0 K, but is {min(self.temperatures):g}.")
        _ = self.pressures
        if not self.include_forces:
            raise InputError("learn judges a model by its forces. Leave out --no-include_forces.")
        if self.valid_data_path and not self.train_data_path:
            raise InputError(
                "--valid_data_path needs --train_data_path. Without either, learn holds out a part "
                "of its own labels."
            )
        unfit = {"--slow_link": self.slow_link, "--optimizer snes": self.optimizer == "snes"}
        for flag, is_given in unfit.items():
            if is_given:
                raise InputError(f"learn trains a committee, which {flag} cannot. Leave it out.")
        if self.offset_per_file and self.labels_per_round == 1:
            raise InputError(
                "--offset_per_file gives each round an offset, which would fit the energy of a "
                "single label away. Raise --labels_per_round."
            )


def _numbers(words: tuple[str, ...], flag: str, unit: str) -> list[float]:
    try:
        numbers = [float(word) for word in words]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise InputError(
            f"{flag} needs numbers in {unit}, with spaces between them, but got "
            f"{' '.join(words)!r}."
        )
    return list(dict.fromkeys(numbers))
