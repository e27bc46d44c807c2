"""Options of the loss and of the updates that lower it."""

from dataclasses import dataclass

from mpi_train.config.option import free_option, option


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """Loss"""

    include_energy: bool = option(True, "Train on energies.")
    include_forces: bool = option(True, "Train on forces.")
    include_stresses: bool | None = option(None, "Train on stress. Default: where the data has it.")
    force_loss_ratio: float = option(1.0, "Weight of the force term, in eV/Å.", at_least=0)
    stress_loss_ratio: float = option(
        0.1, "Weight of the stress term, in GPa. Default: 0.1, or 0.02 for a NEP.", at_least=0
    )
    energy_loss_growth: float | None = option(
        None,
        "The energy term's weight grows from 1 to this during the run. Default: 20 in fine-tuning "
        "with a decaying learning rate, except with adam; 10 for a new NEP; otherwise 1.",
        above=0,
    )
    huber_delta: float = option(0.01, "Errors beyond this count linearly.", above=0)
    energy_huber_delta: float | None = option(
        None,
        "The same for energies, in eV/atom. Default: --huber_delta, or 0.3 times that in a "
        "fine-tuning on forces whose energy weight grows, except with adam. A new NEP has 0.1 "
        "times.",
        above=0,
    )
    force_error: str | None = option(
        None,
        "Train on the error of each atom's force as a whole, or of each component as MatterSim "
        "does. Default: vector, or component with adam and snes.",
        choices=("vector", "component"),
    )


@dataclass(frozen=True, kw_only=True)
class ForgettingOptions:
    """Against forgetting"""

    keep_general: bool | None = option(
        None,
        "Keep the starting model's predictions for other materials, and limit the drift. It needs "
        "no file. Default: on in fine-tuning, except with adam and snes.",
    )
    replay_data_path: tuple[str, ...] = free_option(
        (),
        "Your own structures whose predictions are to be kept as well. They need no labels.",
        path="input",
    )
    replay_ratio: float = option(
        1.0, "How many of those are used. 1 is about 100 small cells.", above=0, below=100
    )
    replay_loss_ratio: float = option(
        1.0, "Their weight. At 1 they count as much as the generated structures.", at_least=0
    )
    freeze_blocks: int = option(
        0, "Leave this many of the first blocks, and the embeddings, as they are.", at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class UpdateOptions:
    """Updates"""

    epochs: int | None = free_option(
        None,
        "Passes over the data. Raise it to continue. Default: for as long as more of them pay, or "
        "1000 with --scheduler step or plateau.",
        at_least=1,
    )
    batch_size: int | None = option(
        None, "Structures per step, over all ranks together. Default: from the data.", at_least=1
    )
    optimizer: str | None = option(
        None,
        "The update rule. Default: soap. adam brings MatterSim's defaults for fine-tuning.",
        choices=("soap", "muon", "adamw", "adam", "snes"),
    )
    lr: float | None = option(
        None,
        "Peak learning rate. Default: by short trials in fine-tuning; otherwise from the "
        "optimizer, batch size, model width and number of elements.",
        above=0,
    )
    scheduler: str | None = option(
        None,
        "linear and cosine warm up and decay to 0. step multiplies the learning rate by 0.95 every "
        "--step_size epochs; plateau halves it after as many without a better model. "
        "Default: linear, or step with --step_size, with snes, and for fine-tuning with adam.",
        choices=("linear", "cosine", "step", "plateau"),
    )
    step_size: int | None = option(
        None, "Epochs, for --scheduler step and plateau. Default: 10.", at_least=1
    )
    max_gradient_norm: float | None = option(
        None,
        "Clip the gradient to this norm; 0 is off. Default: by the optimizer.",
        at_least=0,
    )
    weight_decay: float | None = option(
        None, "Decoupled decay of the weight matrices. Default: by the optimizer.", at_least=0
    )
    outer_steps: bool | None = option(
        None,
        "Apply a second, slower momentum every 8 steps. Default: for new weights with soap.",
    )
    ema_decay: float = option(
        0.99, "Decay of the weight average that is validated and saved.", at_least=0, below=1
    )
    early_stop_patience: int | None = free_option(
        None, "Stop after this many epochs without a better model. Default: never.", at_least=1
    )
    seed: int = option(42, "Seed of new weights and the data's order.", at_least=0, below=2**32)
