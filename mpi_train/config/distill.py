"""The options of `distill`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpi_train.config.given import is_given, with_fallbacks
from mpi_train.config.nep import LIMITS, NepOptions
from mpi_train.config.option import check_values, fields_of, free_option, option
from mpi_train.config.predict import PredictOptions
from mpi_train.config.reading import ReadOptions
from mpi_train.config.run import RunOptions
from mpi_train.config.train import DEFAULT_MODEL, LONGEST_CUTOFF, MODELS, SpeedOptions, TrainConfig
from mpi_train.config.updates import LossOptions
from mpi_train.errors import InputError

DEFAULT_ATOMS, FEWEST_BY_DEFAULT = 100_000, 240  # in all generated structures; structures
EPOCHS = {"m3gnet": 20, "nep": 30}
VALID_FRACTION = 0.04  # of the generated structures


@dataclass(frozen=True, kw_only=True)
class DistillFiles:
    """Teacher and structures"""

    load_model_path: tuple[str, ...] = free_option(
        (), "The teacher: a checkpoint or a run folder. Several give their mean.", path="input"
    )
    train_data_path: tuple[str, ...] = free_option(
        (), "Structures to vary. They need no labels. Default: train.xyz.", path="input"
    )
    valid_data_path: tuple[str, ...] = free_option(
        (),
        "Labelled data to score both models on. Default: a tenth of the structures.",
        path="input",
    )
    test_data_path: tuple[str, ...] = free_option((), "Likewise.", path="input")
    cache_path: str | None = free_option(
        None, "As for train.", path="output_folder", on_every_host=True
    )
    structures: int | None = option(
        None,
        f"How many to generate. Default: enough for {DEFAULT_ATOMS:,} atoms, and at least "
        f"{FEWEST_BY_DEFAULT}.",
        at_least=24,
    )
    temperature: float | None = option(
        None,
        "The highest for dynamics and rattling, in K. Default: that of your hotter structures, "
        "and at least 1000.",
        above=0,
        at_most=100_000,
    )
    seed: int = option(42, "Seed of the structures and the training.", at_least=0, below=2**32)


@dataclass(frozen=True, kw_only=True)
class StudentOptions:
    """Student"""

    model: str = free_option("m3gnet", "Its kind. nep reads nep.in.", choices=MODELS)
    units: int | None = free_option(
        None, "Its width. Default: 32, or 30 for a NEP.", at_least=1, at_most=4096
    )
    num_blocks: int | None = free_option(None, "Its depth. Default: 1.", at_least=1, at_most=100)
    cutoff: float | None = free_option(
        None, "In Å. Default: the teacher's.", above=0, at_most=LONGEST_CUTOFF
    )
    threebody_cutoff: float | None = free_option(
        None, "For angles, in Å. Default: the teacher's.", above=0, at_most=LONGEST_CUTOFF
    )
    epochs: int | None = free_option(
        None, "Raise it to continue. Default: 20, or 30 for a NEP.", at_least=1
    )
    batch_size: int | None = option(None, "As for train.", at_least=1)
    lr: float | None = option(None, "As for train.", above=0)


@dataclass(frozen=True, kw_only=True)
class DistillConfig(
    DistillFiles, StudentOptions, NepOptions, PredictOptions, LossOptions, SpeedOptions, RunOptions
):
    """Train a small, fast student of a model."""

    def __post_init__(self, _fallbacks: object) -> None:
        check_values(self)
        self.check_kernels()
        if not self.load_model_path:
            raise InputError(
                "distill needs --load_model_path, the teacher: a run folder, a checkpoint, or "
                f"{DEFAULT_MODEL} for MatterSim's release."
            )

    def for_review(self, teacher: Path, sets: list[str], has_label: list[bool]) -> TrainConfig:
        """A fine-tuning on those of "train", "valid" and "test" that have labels.

        The first of them is trained on. `has_label` says whether it has energy, forces and stress.
        """
        values = {name: getattr(self, name) for name in fields_of(PredictOptions)}
        values |= zip(
            ("include_energy", "include_forces", "include_stresses"), has_label, strict=True
        )
        for role, name in zip(("train", *sets[1:]), sets, strict=True):
            values[f"{role}_data_path"] = getattr(self, f"{name}_data_path")
        return TrainConfig(
            load_model_path=str(teacher),
            save_path=self.save_path,
            cache_path=self.cache_path,
            epochs=1,  # so that no frames are held out
            **values,
        )

    def for_training(self, labelled: Path, cutoff: float, threebody_cutoff: float) -> TrainConfig:
        """The student's training on the file `labelled`. The cutoffs are the teacher's, in Å."""
        # The user's files and their keys and units have no part in it.
        own = {"load_model_path", "train_data_path", "valid_data_path", "test_data_path"}
        own |= {"overwrite", *fields_of(ReadOptions)}
        shared = fields_of(self).keys() & fields_of(TrainConfig).keys() - own
        values = {name: getattr(self, name) for name in shared}
        usual: dict[str, Any] = {"epochs": EPOCHS[self.model]}
        if self.model == "nep":
            low, high = LIMITS["cutoff"][0]
            cutoff, threebody_cutoff = (
                min(max(own, low), high) for own in (cutoff, threebody_cutoff)
            )
        else:
            usual |= {"units": 32, "num_blocks": 1}
        usual |= {
            "cutoff": cutoff,
            "threebody_cutoff": min(threebody_cutoff, self.cutoff or cutoff),
        }
        values |= {name: own for name, own in usual.items() if values[name] is None}
        given = {name: values.pop(name) for name in shared if is_given(self, name)}
        config = TrainConfig(
            train_data_path=(str(labelled),),
            energy_key="energy",  # which asks for predictions
            valid_fraction=VALID_FRACTION,
            from_scratch=True,
            **given,
        )
        return with_fallbacks(config, values)
