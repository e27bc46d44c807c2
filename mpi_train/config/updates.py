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
    stress_loss_ratio: float = option(0.1, "Weight of the stress term, in GPa.", at_least=0)
    huber_delta: float = option(0.01, "Errors beyond this count linearly.", above=0)


@dataclass(frozen=True, kw_only=True)
class UpdateOptions:
    """Updates"""

    epochs: int = free_option(1000, "Passes over the data. Raise it to go on.", at_least=1)
    batch_size: int = option(16, "Structures a step, over all ranks together.", at_least=1)
    optimizer: str = option("adam", "The update rule.", choices=("adam",))
    lr: float | None = option(
        None, "Peak learning rate. Default: 2e-4, or 2e-3 from scratch.", above=0
    )
    scheduler: str | None = option(
        None,
        "step multiplies the rate by 0.95 every --step_size epochs; the others warm up and then "
        "decay to 0. Default: step, or linear from scratch.",
        choices=("step", "linear", "cosine"),
    )
    step_size: int = option(10, "Epochs between the drops of --scheduler step.", at_least=1)
    max_gradient_norm: float | None = option(
        None,
        "Clip the gradient to this norm; 0 is off. Default: 1, or 0.01 from scratch.",
        at_least=0,
    )
    ema_decay: float = option(
        0.99, "Of the averaged weights, which are validated and saved.", at_least=0, below=1
    )
    early_stop_patience: int | None = free_option(
        None, "Stop after this many epochs without a better model. Default: never.", at_least=1
    )
    seed: int = option(42, "For new weights and the data's order.", at_least=0, below=2**32)
