"""What the log says of a population."""

from mpi_train.parallel.world import World
from mpi_train.tables import ERROR_UNITS, format_table
from mpi_train.training.population.pbt import Replacement
from mpi_train.training.population.progress import PopulationProgress
from mpi_train.training.population.teams import Layout


def layout_table(layout: Layout, world: World) -> str:
    rows = []
    for member in range(layout.size):
        ranks = layout.ranks_of(member)
        hosts = dict.fromkeys(world.host_names[rank] for rank in ranks)
        rows.append([member, ", ".join(map(str, ranks)), ", ".join(hosts)])
    return format_table(["member", "ranks", "hosts"], rows)


def member_table(population: PopulationProgress) -> str:
    """The last epoch's mean absolute errors, on the validation data if there are any."""
    best = population.members[population.best]
    letters = [letter for letter in ERROR_UNITS if f"mae_{letter}" in best.metrics_of(best.epoch)]
    scored = "valid" if "valid_loss" in best.history[-1] else "train"
    header = ["member", "lr", f"{scored} loss", *(ERROR_UNITS[letter][0] for letter in letters)]
    rows = []
    for member, progress in enumerate(population.members):
        if member in population.diverged:
            rows.append([member, *["-"] * len(header[1:]), "-", "diverged"])
            continue
        metrics, last = progress.metrics_of(progress.epoch), progress.history[-1]
        # A member's draw of the frames may lack a label.
        errors = [
            f"{ERROR_UNITS[key][1] * metrics[f'mae_{key}']:.3f}" if f"mae_{key}" in metrics else "-"
            for key in letters
        ]
        rate, loss, seconds = f"{last['lr']:.2e}", f"{metrics['loss']:.3e}", last["train_seconds"]
        note = "has the best model" * (member == population.best)
        rows.append([member, rate, loss, *errors, f"{seconds:.2f}", note])
    return format_table([*header, "seconds", ""], rows)


def replacement_line(replacement: Replacement, has_diverged: bool) -> str:
    return (
        f"Member {replacement.child}{' has diverged and' * has_diverged} goes on from member "
        f"{replacement.parent}, at {replacement.lr_change:g} times its rate"
    )


def schedule_table(population: PopulationProgress) -> str:
    """A row for each stretch of epochs in which the settings stayed the same."""
    keys, rows, first = ("lr", "force_loss_ratio", "stress_loss_ratio"), [], 1
    schedule = population.winning_schedule()
    settings = [[row["member"], *(f"{row[key]:.3g}" for key in keys)] for row in schedule]
    for row, own, following in zip(schedule, settings, [*settings[1:], None], strict=True):
        if own != following:
            rows.append([f"{first} to {row['epoch']}", *own])
            first = row["epoch"] + 1
    return format_table(["epochs", "member", *keys], rows)
