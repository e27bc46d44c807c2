"""Fine-tuning a small model of MPtrj's sample, which stands in for MatterSim's release."""

from tools.accuracy.runs import SMALL, Rows, Run, Workshop

PRETRAINED_FRAMES, PRETRAINING_EPOCHS, EPOCHS = 900, 16, 10
TARGETS = ("alkali", "silicon")


def _stand_in(shop: Workshop) -> Run:
    general = shop.part("mptrj", 0, PRETRAINED_FRAMES)
    return shop.train("stand_in", general, PRETRAINING_EPOCHS, "--from_scratch", *SMALL)


def _on_fifty_frames(shop: Workshop, target: str, name: str, *flags: object) -> Run:
    train, valid = (shop.part(target, *span, shuffled=True) for span in ((0, 50), (50, 150)))
    flags += ("--valid_data_path", valid)
    return shop.train(f"fine_tuning/{target}_{name}", train, EPOCHS, *flags)


def _describe(run: Run) -> str:
    row = run.history[-1]
    errors = f"{1e3 * row['valid_mae_f']:.0f} meV/Å, {1e3 * row['valid_mae_e']:.1f} meV/atom"
    return f"{errors}; {run.train_seconds:.1f} s"


def against_scratch(shop: Workshop) -> Rows:
    """Equal shapes, frames, batches and epochs, and so equal cost."""
    loaded = ("--load_model_path", _stand_in(shop).folder)
    compared = {"scratch": ("--from_scratch", *SMALL), "tuned": loaded}
    ways = compared | {
        "adam": (*loaded, "--optimizer", "adam"),
        "frozen": (*loaded, "--freeze_blocks", 1),
    }
    for name, flags in compared.items():  # they are close on this set
        for seed in (1, 2):
            run = _on_fifty_frames(shop, "alkali", f"{name}_{seed}", *flags, "--seed", seed)
            yield f"alkali, {name}, seed {seed}", _describe(run)
    for target in TARGETS:
        for name, flags in ways.items():
            yield f"{target}, {name}", _describe(_on_fifty_frames(shop, target, name, *flags))


def forgetting(shop: Workshop) -> Rows:
    """On general frames that neither the stand-in nor replay has seen."""
    stand_in, unseen = _stand_in(shop), shop.part("mptrj", PRETRAINED_FRAMES, 1000)
    loaded = ("--load_model_path", stand_in.folder)
    seen = shop.part("mptrj", 0, PRETRAINED_FRAMES)
    ways = {
        "tuned": loaded,
        "replay": (*loaded, "--replay_data_path", seen),
        "model_labelled_replay": (*loaded, "--replay_data_path", shop.without_labels(seen)),
    }
    yield (
        "the stand-in's force MAE on them",
        f"{shop.errors(stand_in, unseen)['forces'][0]:.0f} meV/Å",
    )
    for target in TARGETS:
        for name, flags in ways.items():
            run = _on_fifty_frames(shop, target, name, *flags)
            general = shop.errors(run, unseen)["forces"][0]
            yield f"{target}, {name}", f"{general:.0f} meV/Å; on its own set {_describe(run)}"


def rates(shop: Workshop) -> Rows:
    loaded = ("--load_model_path", _stand_in(shop).folder)
    for target in TARGETS:
        for rate in (3e-4, 3e-3):
            run = _on_fifty_frames(shop, target, str(rate), *loaded, "--lr", rate)
            yield f"{target}, --lr {rate:g}", _describe(run)
