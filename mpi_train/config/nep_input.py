"""GPUMD's nep.in, which sets nothing here. Its owner is told so, and what to use instead."""

import os
from collections.abc import Iterable
from pathlib import Path

from mpi_train.config.accept import Doubts
from mpi_train.files import decoded

NEW_MODEL_SIZE = "--units and --num_blocks, with --from_scratch"
EQUIVALENTS = {
    "type": "not needed",
    "version": "not needed",
    "prediction": "the command predict",
    "cutoff": "--cutoff and --threebody_cutoff, with --from_scratch",
    "neuron": NEW_MODEL_SIZE,
    "n_max": NEW_MODEL_SIZE,
    "l_max": NEW_MODEL_SIZE,
    "basis_size": NEW_MODEL_SIZE,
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


def review_nep_input(train_data: Iterable[str], doubts: Doubts) -> None:
    """Of the nep.in beside each train.xyz."""
    files = (Path(name).expanduser() for name in train_data)
    for path in (file.with_name("nep.in") for file in files if file.name == "train.xyz"):
        if os.access(path, os.R_OK) and path.is_file():
            _review(path, doubts)


def _review(path: Path, doubts: Doubts) -> None:
    lines = "".join(decoded([path.read_bytes()])).splitlines()
    rows = [line.partition("#")[0].lower().split() for line in lines]
    settings = {words[0]: words[1:] for words in rows if words}
    if settings.get("prediction") == ["1"]:
        doubts.refuse(
            "nep_prediction",
            f"{path} has `prediction 1`, but this command trains.",
            "To predict, run `python -m mpi_train predict --load_model_path MODEL --data_path "
            "train.xyz`. To train, remove that line.",
        )
    listed = [f"  {key[:40]}: {EQUIVALENTS.get(key, 'none')}" for key in list(settings)[:40]]
    heading = (
        f"{path} is not read. Set flags, or write mpi_train.toml. The equivalents of its keys:"
    )
    doubts.warn("\n".join([heading, *listed]))
