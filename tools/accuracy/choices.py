"""One setting at a time, on a small model and validation data."""

from tools.accuracy.runs import SMALL, Rows, Workshop


def batches(shop: Workshop) -> Rows:
    """The rule for the rate at larger batches, beside half and twice that rate."""
    train, valid = shop.part("acac", 0, 450), shop.part("acac", 450, 500)
    flags = ["--from_scratch", *SMALL, "--valid_data_path", valid]
    base = shop.train("batches/default", train, 8, *flags)
    yield "default batch", f"{1e3 * base.history[-1]['valid_mae_f']:.1f} meV/Å"
    for times in (4, 16):
        size = ["--batch_size", times * base.settings["batch_size"]]
        runs = [shop.train(f"batches/{times}", train, 8, *flags, *size)]
        for factor in (0.5, 2):
            rate = ["--lr", factor * runs[0].settings["lr"]]
            runs.append(shop.train(f"batches/{times}_{factor}", train, 8, *flags, *size, *rate))
        errors = ", ".join(f"{1e3 * run.history[-1]['valid_mae_f']:.1f}" for run in runs)
        yield f"{times} times the batch: at the rule's rate, half, twice", f"{errors} meV/Å"


def _small_sets(shop: Workshop) -> dict[str, tuple[object, ...]]:
    """By name: the data, the epochs and the flags."""
    parts = {
        "acac": (shop.part("acac", 0, 450), shop.part("acac", 450, 500), 4),
        "alkali": (shop.part("alkali", 0, 200, True), shop.part("alkali", 200, 460, True), 3),
    }
    return {
        name: (train, epochs, "--from_scratch", *SMALL, "--valid_data_path", valid)
        for name, (train, valid, epochs) in parts.items()
    }


def optimizers(shop: Workshop) -> Rows:
    for name, settings in _small_sets(shop).items():
        for rule in ("soap", "muon", "adamw", "adam"):
            run = shop.train(f"choices/{name}_{rule}", *settings, "--optimizer", rule)
            yield f"{name}, {rule}", f"{1e3 * run.history[-1]['valid_mae_f']:.1f} meV/Å"
