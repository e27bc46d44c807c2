"""Fine-tuning MatterSim's released models with the default settings."""

from mpi_train.config.train import DEFAULT_MODEL
from tests import jobs
from tools.accuracy.runs import Rows, Run, Workshop

EPOCHS = {"silicon": 30, "molybdenum": 20, "water30": 20, "acac": 10, "alkali": 5}
SECOND_SEED = ("--seed", 1)


def _tuned(
    shop: Workshop, data: str, *flags: object, epochs: int = 0, module: str = "mpi_train"
) -> Run:
    if data == "acac":
        train, held_out = shop.part(data, 0, 450), ("--valid_data_path", shop.part(data, 450, 500))
    elif data == "alkali":
        valid = shop.part(data, 104, 400, step=5)
        train, held_out = shop.part(data, 0, 100), ("--valid_data_path", valid)
    else:
        train, held_out = shop.file(data), ("--test_data_path", shop.file(f"{data}_test"))
    epochs = epochs or EPOCHS[data]
    words = [data, epochs, *(str(flag).rpartition("/")[2] for flag in flags), module]
    name = "fine_tuning/" + "_".join(map(str, words))
    return shop.train(name, train, epochs, *held_out, *flags, module=module)


def _describe(run: Run) -> str:
    """The best model on the test data, or else the last one on the validation data."""
    summary = jobs.summary(run.folder)
    name = "test" if "test" in summary else "valid"
    final = {f"test_{key}": value for key, value in summary.get("test", {}).items()}
    before, after = (
        f"{1e3 * row[f'{name}_mae_f']:.1f} / {1e3 * row[f'{name}_mae_e']:.2f}"
        for row in (summary["start"], final or summary["final"])
    )
    return f"{before} to {after}; lr {run.settings['lr']:g}; {run.wall_seconds:.0f} s"


def accuracy(shop: Workshop) -> Rows:
    for data in ("silicon", "molybdenum", "water30", "acac"):
        yield data, _describe(_tuned(shop, data))
    for data in ("molybdenum", "acac"):
        yield f"{data}, second seed", _describe(_tuned(shop, data, *SECOND_SEED))


def many_elements(shop: Workshop) -> Rows:
    for flags in ((), SECOND_SEED, ("--load_model_path", "mattersim-v1.0.0-5m")):
        for epochs in (5, 30):
            run = _tuned(shop, "alkali", *flags, epochs=epochs)
            yield " ".join(map(str, (epochs, "epochs", *flags))), _describe(run)


def forgetting(shop: Workshop) -> Rows:
    general = [shop.part(data, 0, 100) for data in ("mptrj", "alkali")]

    def general_errors(model: Run | str) -> str:
        return ", ".join(f"{shop.errors(model, path)['forces'][0]:.1f}" for path in general)

    yield "the release: force MAE on MPtrj and alkali", general_errors(DEFAULT_MODEL)
    replay = ("--replay_data_path", shop.part("mptrj", 100, 400))
    ways = {"defaults": (), "replay": replay, "--no-keep_general": ("--no-keep_general",)}
    for data, epochs in (("molybdenum", 20), ("silicon", 10)):
        for name, flags in ways.items():
            run = _tuned(shop, data, *flags, epochs=epochs)
            yield f"{data}, {name}", f"{general_errors(run)}; its own: {_describe(run)}"


def mixed_precision(shop: Workshop) -> Rows:
    for data in ("molybdenum", "acac"):
        yield f"{data}, fp32", _describe(_tuned(shop, data, "--no-use_amp"))
        yield f"{data}, a CPU's bf16", _describe(_tuned(shop, data, "--use_amp"))
        yield (
            f"{data}, a card's default",
            _describe(_tuned(shop, data, module="tools.emulated_card")),
        )
