"""GPUMD's nep.in: the settings of a NEP, and a hint at the equivalent options for an M3GNet."""

import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mpi_train.config.accept import Doubts
from mpi_train.config.given import is_given, with_fallbacks
from mpi_train.config.nep import faults_of_shape, whole_l_max
from mpi_train.config.option import in_words, suggestion
from mpi_train.config.train import NEP_STRESS_RATIO, TrainConfig
from mpi_train.console import logger
from mpi_train.errors import InputError
from mpi_train.files import decoded

NEW_MODEL_SIZE = "--units and --num_blocks, with --from_scratch"
EQUIVALENTS = {
    "type": "not needed",
    "version": "not needed",
    "prediction": "the command predict",
    "cutoff": "--cutoff and --threebody_cutoff, with --from_scratch",
    **dict.fromkeys(("neuron", "n_max", "l_max", "basis_size"), NEW_MODEL_SIZE),
    "generation": "--epochs",
    "batch": "--batch_size",
    "population": "--population, with --optimizer snes",
    "lambda_e": "always 1; set --force_loss_ratio and --stress_loss_ratio",
    "lambda_f": "--force_loss_ratio",
    "lambda_v": "--stress_loss_ratio",
    "lambda_2": "--weight_decay",
    "fine_tune": "--load_model_path",
    "save_potential": "--save_checkpoint and --ckpt_interval",
    "zbl": "none; the model has no added repulsion at short distances",
}
GPUMD_SHAPE = {
    **{"cutoff": 8.0, "threebody_cutoff": 4.0, "n_max": (6, 6), "basis_size": (6, 6)},
    **{"l_max": (4, 2, 0), "units": 30, "zbl": 0.0},
}
GPUMD_WEIGHTS = {"lambda_e": 1.0, "lambda_f": 1.0, "lambda_v": 0.1}
KEY_OF_OPTION = {"types": "type", "units": "neuron", "threebody_cutoff": "cutoff"}
# Keys with the one value that means a plain NEP4, and what any other asks for.
KINDS = {
    "version": ("4", "another version than NEP4"),
    "model_type": ("0", "a model of dipoles, polarizabilities or temperatures"),
    "charge_mode": ("0", "a model with charges (qNEP)"),
    "vdw": ("0", "a model with a van der Waals term"),
    "use_typewise_cutoff": (None, "typewise cutoffs"),
    "use_typewise_cutoff_zbl": (None, "ZBL with typewise cutoffs"),
}
OF_EVOLUTION = (
    *("generation", "population", "batch", "use_full_batch", "lambda_1", "lambda_2", "sigma0"),
    *("initial_para", "save_potential", "output_interval", "output_descriptor", "import_q_scaler"),
    *("atomic_v", "lambda_q", "lambda_z", "epoch", "start_lr", "stop_lr", "weight_decay"),
)
OF_THE_LOSS = ("lambda_shear", "force_delta", "type_weight")
READ = ("type", "cutoff", "n_max", "basis_size", "l_max", "neuron", "zbl", "fine_tune")
KNOWN = (*READ, "prediction", *GPUMD_WEIGHTS, *KINDS, *OF_EVOLUTION, *OF_THE_LOSS)


class Line(NamedTuple):
    path: Path
    number: int
    key: str
    words: list[str]

    def error(self, finding: str) -> InputError:
        return InputError(f"{self.path}, line {self.number}: `{self.key[:40]}` {finding}.")

    def unsupported(self, kind: str) -> InputError:
        return self.error(f"asks for {kind}, which mpi_train does not have. Change or remove it")

    def numbers(self, kind: Callable[[str], float], *counts: int) -> tuple[Any, ...]:
        try:
            values = tuple(map(kind, self.words))
        except ValueError:
            values = ()
        if len(values) not in counts or not all(0 <= own < math.inf for own in values):
            noun = "whole number" if kind is int else "number"
            raise self.error(f"needs {counts[0]} {noun}{'s' * (counts[0] > 1)}, none negative")
        return values


def with_nep_input(config: TrainConfig) -> TrainConfig:
    """With --model nep, its values for the options that are not given. On rank 0."""
    files = (Path(name).expanduser() for name in config.train_data_path)
    paths = [file.with_name("nep.in") for file in files if file.name == "train.xyz"]
    paths = [Path("nep.in")] * (config.model == "nep") + paths
    if (path := next(filter(os.path.isfile, paths), None)) is None:
        return config
    try:
        text = "".join(decoded([path.read_bytes()]))
    except OSError as error:
        if config.model != "nep":
            return config
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    rows = enumerate((line.partition("#")[0].split() for line in text.split("\n")), 1)
    lines = [Line(path, number, words[0].lower(), words[1:]) for number, words in rows if words]
    doubts = Doubts(config.accept)
    if any(line[2:] == ("prediction", ["1"]) for line in lines):
        doubts.refuse(
            "nep_prediction",
            f"{path} has `prediction 1`, but this command trains.",
            "To predict, run `python -m mpi_train predict --load_model_path MODEL --data_path "
            "train.xyz`. To train, remove that line.",
        )
    if config.model == "nep":
        return _with_settings(config, _by_key(lines), path)
    keys = list(dict.fromkeys(line.key for line in lines))[:40]
    listed = "".join(f"\n  {key[:40]}: {EQUIVALENTS.get(key, 'none')}" for key in keys)
    doubts.warn(
        f"{path} is not read without --model nep. For an M3GNet, set flags or write "
        f"mpi_train.toml. The equivalents of its keys:{listed}"
    )
    return config


def _by_key(lines: list[Line]) -> dict[str, Line]:
    by_key: dict[str, Line] = {}
    for line in lines:
        if line.key not in KNOWN:
            raise line.error(f"is no key of nep.in. {suggestion(line.key, KNOWN).rstrip('.')}")
        first = by_key.setdefault(line.key, line)
        if first.words != line.words and line.key not in (*OF_EVOLUTION, *OF_THE_LOSS):
            raise line.error(f"has other values in line {first.number}. Remove one")
        if line.key in KINDS and line.words != [KINDS[line.key][0]]:
            raise line.unsupported(KINDS[line.key][1])
    return by_key


def _with_settings(config: TrainConfig, lines: dict[str, Line], path: Path) -> TrainConfig:
    values = _shape(lines) | _loss_ratios(lines)
    if (line := lines.get("fine_tune")) and config.from_scratch:
        logger.info(f"`fine_tune` in {path} is unused, since this run has new weights")
    elif line:
        if not line.words:
            raise line.error("needs the file of the model to start from")
        values["load_model_path"] = str(path.parent / line.words[0])
    flags = [name for name in values if is_given(config, name)]
    values = {name: own for name, own in values.items() if name not in flags}
    if not (config.load_model_path or "load_model_path" in values):
        for name, fault in faults_of_shape(values):
            raise lines[KEY_OF_OPTION.get(name, name)].error(fault)
        usual = {name: own for name, own in GPUMD_SHAPE.items() if not is_given(config, name)}
        if is_given(config, "cutoff") and "threebody_cutoff" in usual:
            usual["threebody_cutoff"] = min(4.0, config.cutoff or 0)
        config = with_fallbacks(config, {name: usual[name] for name in usual if name not in values})
    said = ", ".join(f"--{name} {in_words(own)}" for name, own in values.items())
    logger.info(f"Settings from {path}: {said or 'none'}")
    if flags:
        logger.info(f"These options are given, and so override {path}: --{', --'.join(flags)}")
    if unused := [key for key in lines if key in OF_EVOLUTION]:
        logger.info(f"Unused in {path}, since they steer GPUMD's own training: {', '.join(unused)}")
    if unused := [key for key in lines if key in OF_THE_LOSS]:
        logger.warning(f"Unused in {path}, since the loss has no such weight: {', '.join(unused)}")
    return dataclasses.replace(config, **values)


def _shape(lines: dict[str, Line]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if line := lines.get("type"):
        values["types"] = tuple(line.words[1:])
        if not values["types"] or line.words[0] != str(len(values["types"])):
            raise line.error("needs the number of elements, and then as many symbols")
    if line := lines.get("cutoff"):
        if len(line.words) > 2:
            raise line.unsupported("typewise cutoffs")
        values["cutoff"], values["threebody_cutoff"] = line.numbers(float, 2)
    values |= {key: lines[key].numbers(int, 2) for key in ("n_max", "basis_size") if key in lines}
    if line := lines.get("l_max"):
        numbers = line.numbers(int, 3, *range(1, 8))
        if any(numbers[3:]):
            raise line.unsupported("the four-body terms q_112, q_123, q_233 or q_134")
        values["l_max"] = whole_l_max(numbers[:3])
    if line := lines.get("neuron"):
        values["units"], *second = line.numbers(int, 1, 2)
        if any(second):
            raise line.unsupported("two hidden layers")
    if line := lines.get("zbl"):
        if line.path.with_name("zbl.in").exists():
            raise line.unsupported("ZBL with the parameters of zbl.in")
        (values["zbl"],) = line.numbers(float, 1)
    for name in ("cutoff", "threebody_cutoff", "units"):
        if values.get(name) == 0:
            raise lines[KEY_OF_OPTION.get(name, name)].error("must be above 0")
    return values


def _loss_ratios(lines: dict[str, Line]) -> dict[str, Any]:
    """The losses differ, so each weight counts by its ratio to GPUMD's default."""
    if not (given := lines.keys() & GPUMD_WEIGHTS):
        return {}
    energy, forces, virial = (
        lines[key].numbers(float, 1)[0] / usual if key in given else 1.0
        for key, usual in GPUMD_WEIGHTS.items()
    )
    ratios = {"force_loss_ratio": forces, "stress_loss_ratio": NEP_STRESS_RATIO * virial}
    rounded = {name: float(f"{own / (energy or 1):.6g}") for name, own in ratios.items()}
    return {"include_energy": bool(energy)} | rounded
