"""Options of the run folder, of stopping, and of trackers."""

from dataclasses import dataclass

from mpi_train.config.given import RemembersGiven
from mpi_train.config.option import free_option


@dataclass(frozen=True, kw_only=True)
class RunOptions(RemembersGiven):
    """The run folder"""

    save_path: str = free_option(
        "results", "The run folder. The same command continues its run.", path="output_folder"
    )
    overwrite: bool = free_option(
        False, "Move a used run folder's files aside and start afresh.", command_line_only=True
    )
    checkpoint_every: float = free_option(
        600.0, "Longest time between checkpoints.", duration=True, at_least=0
    )
    max_time: float | None = free_option(
        None, "Stop with a checkpoint after this long.", duration=True, above=0
    )
    stall_timeout: float = free_option(
        600.0, "Give up on a silent rank after this long.", duration=True, at_least=1
    )
    mirror_path: str | None = free_option(
        None,
        "A folder in which every other host keeps a copy of the latest checkpoint.",
        path="output_folder",
    )
    save_checkpoint: bool = free_option(
        False, "Also write MatterSim's ckpt_N.pth; N counts from 0."
    )
    ckpt_interval: int = free_option(10, "Epochs between those files.", at_least=1)
    tensorboard: bool = free_option(False, "Log each epoch to tensorboard/ in the run folder.")
    run_name: str = free_option("example", "The run's name in Weights & Biases.")
    wandb: bool = free_option(False, "Log each epoch to Weights & Biases.")
    wandb_project: str = free_option("wandb_test", "The project in Weights & Biases.")
    wandb_api_key: str | None = free_option(
        None, "Default: $WANDB_API_KEY, or the saved login.", command_line_only=True
    )
