"""The one-time upgrade of a run that release 0.1 or 0.2 stored, in checkpoint format 1 or 2.

It has three steps, as more becomes known: `with_layout` needs only the checkpoint, `with_frames`
the files, and `with_recipe` the training frames. The numbers and rules here are those releases'
own, and must not follow today's.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mpi_train.config.resolved import RECIPE_OPTIONS, Recipe
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.data.loading import DataLoader
from mpi_train.errors import InputError
from mpi_train.files import BEST_MODEL
from mpi_train.model.files import read_model
from mpi_train.model.potential import Potential
from mpi_train.records import Floats
from mpi_train.run_folder.checkpoints import FORMAT, Checkpoint, Damaged, change_progress, decode
from mpi_train.run_folder.folder import CHECKPOINT, RunFolder
from mpi_train.run_folder.mirror import Mirror
from mpi_train.run_folder.moved_models import find_starting_members
from mpi_train.startup.earlier_frames import Recovery, digest_with_tables, unread_by_0_1
from mpi_train.startup.frame_list import (
    FrameList,
    as_tensors,
)
from mpi_train.startup.splits import FITTED, Splits, digests_of, load_data

# A run of 0.1 may still be given these, since today's readers ask for them.
READING_SINCE_0_1: dict[str, Any] = {
    **dict.fromkeys(("energy_unit", "length_unit", "forces_unit", "head")),
    "stress_order": "voigt",
    "type_map": [],
}
# The options that are newer than 0.1, with the values that describe what its runs did.
OPTIONS_SINCE_0_1: dict[str, Any] = {
    **dict.fromkeys(("keep_general", "offset_per_file", "slow_link"), False),
    **dict.fromkeys(("max_force", "member_noise")),
    **READING_SINCE_0_1,
    "accept": [],
    "energy_loss_growth": 1.0,
}
OPTIONS_SINCE_0_2: dict[str, Any] = {
    **dict.fromkeys(("model", "zbl")),
    **dict.fromkeys(("types", "n_max", "basis_size", "l_max"), ()),
}


def in_first_mirror(mirror: Mirror, found: Checkpoint | None) -> Checkpoint | None:
    """The further of `found` and the one checkpoint that 0.1 kept at a mirror's top. Collective.

    That is known only by the --save_path which its run began with, and 0.1 also wrote it for a
    copy of the run folder, or after a rename.
    """
    world, own = mirror.world, mirror.folder.path.resolve()
    if (found and found.format > 1) or not world.any((mirror.path / CHECKPOINT).exists()):
        return found

    def kept_in(folder: Path) -> Checkpoint | None:
        with contextlib.suppress(OSError, Damaged, InputError):
            return decode((folder / CHECKPOINT).read_bytes(), str(folder))
        return None

    def runs_beside() -> set[str]:
        others = {path.resolve() for path in own.parent.iterdir()} - {own, mirror.path.resolve()}
        return {kept.identity.run_id for kept in map(kept_in, others) if kept}

    def at_the_top() -> Checkpoint | None:
        if not (kept := kept_in(mirror.path)) or kept.identity.run_id in copies:
            return None
        is_here = Path(kept.identity.settings["save_path"]).expanduser().resolve() == own
        return kept if is_here and (found or kept).identity.run_id == kept.identity.run_id else None

    copies = world.from_root(runs_beside)
    return mirror.further_of(found, at_the_top)


def with_layout(saved: Checkpoint) -> Checkpoint:
    """Adds the settings and fields that the run's release lacked. Its frames stay unknown."""
    saved.identity.settings.update(OPTIONS_SINCE_0_2 | saved.identity.settings)
    if saved.identity.recipe:
        return saved
    settings, review = saved.identity.settings, saved.identity.review or {}
    if saved.format == 1:
        settings |= OPTIONS_SINCE_0_1 | {"reference_energies": [settings["reference_energies"]]}
        settings["by_recipe"] += ["keep_general", "energy_loss_growth"]
        # With no start to compete, a best_epoch of 0 still means that there is no best model yet.
        change_progress(saved.state, lambda progress: progress | {"start": {}})
    if review.pop("is_from_format_1", saved.format == 1):  # 0.2 may have continued it
        unset = [name for name, value in READING_SINCE_0_1.items() if settings[name] == value]
        saved, review = saved._replace(format=1), review | {"open_options": unset}
    settings["energy_huber_delta"] = settings["huber_delta"]
    settings["by_recipe"].append("energy_huber_delta")
    chosen, resample = set(RECIPE_OPTIONS) - set(settings["by_recipe"]), settings["resample"]
    given = sorted(name for name in chosen if settings[name] != getattr(TrainConfig, name))
    recipe = Recipe(
        **{name: settings[name] for name in RECIPE_OPTIONS},
        **_soap(*settings.get("soap", {}).values()),
        most_epochs=settings["epochs"],
        steady_steps=0,
        takes_held_out=False,
        scored_energy_weight=1.0,
        prefers_late_epochs=False,
        records_drift=False,
        drift_target=0.0,
        warm_up_part=0.1,
        longest_warm_up=500,
        outer_steps_interval=8,
        outer_steps_lr=0.35,
        outer_steps_momentum=0.75,
        layer_rates=settings["optimizer"] in ("muon", "soap") and not saved.whitening,
        resample=not settings["from_scratch"] if resample is None else resample,
        release="0.1.0" if saved.format == 1 else "0.2.0",
        given=given,
        reasons={
            name: "given" if name in given else "chosen by an earlier release"
            for name in ("optimizer", "batch_size", "lr", "scheduler")
        },
    )
    return saved._replace(identity=saved.identity._replace(review=review, recipe=recipe))


def with_frames(
    saved: Checkpoint, start: Potential, loader: DataLoader, config: TrainConfig, folder: RunFolder
) -> Checkpoint:
    """Adds the run's frames, unless its data has changed. Collective. It mends `start` in place."""
    if saved.frames:
        return saved
    world, review, digests = loader.world, saved.identity.review, saved.identity.digests
    unread = review["unread_sources"] = {}
    for name in (*FITTED, "replay_data_path"):
        if (patterns := getattr(config, name)) and saved.format == 1:
            unread[name] = world.from_root(lambda: unread_by_0_1(patterns))
    loaded = load_data(loader, config, unread)
    for name, today in digests_of(loaded).items():
        patterns = getattr(config, name)
        if today != digests[name]:
            if world.from_root(lambda: digest_with_tables(patterns)) != digests[name]:  # noqa: B023
                return saved
            digests[name] = today

    def recover() -> tuple[dict[str, FrameList], dict[str, Any]]:
        datasets = {name: loaded[name].dataset for name in FITTED if name in loaded}
        return Recovery(saved, start, config, datasets, folder).frames_and_review()

    frames, review = world.from_root(recover)
    if config.population_mode == "committee" and saved.state:
        start.reference_energies = world.from_root(lambda: _true_references(saved, start, config))
        saved.start["model"] = start.as_checkpoint()["model"]
    return saved._replace(
        identity=saved.identity._replace(review=review), frames=as_tensors(frames)
    )


def with_recipe(
    saved: Checkpoint, splits: Splits, whiten: Callable[[], dict[str, Any]]
) -> Checkpoint:
    """Adds what those releases derived from the training frames at each start. Collective."""
    if saved.format == FORMAT:
        return saved
    recipe, whitening = saved.identity.recipe, saved.whitening
    if splits.replay is not None and not whitening:  # 0.1 had replay frames in its batches
        whitening = whiten()
    if whitening:
        soap = _soap_of_a_fine_tuning(saved.identity.settings, splits.train)
        recipe = dataclasses.replace(recipe, layer_rates=False, **soap)
    identity = saved.identity._replace(recipe=recipe)
    return saved._replace(identity=identity, whitening=whitening, format=FORMAT)


def _true_references(saved: Checkpoint, start: Potential, config: TrainConfig) -> Floats:
    """A committee stored some member's as its start's. Member 0 has them, but for its offset."""
    assert saved.state is not None
    first = saved.state["population"]["members"][0]["reference_energies"].numpy()
    if config.from_scratch:
        return first
    source = find_starting_members(
        config.load_model_path, saved.identity.digests["load_model_path"]
    )
    if not source:  # then members are alike, or their committee is gone
        return start.reference_energies
    own, best = (read_model(p) for p in (source[0], source[0].parents[2] / BEST_MODEL))
    return first - (own.reference_energies - best.reference_energies)


def _soap(
    momentum: float = 0.9,
    damping: float = 1e-3,
    covariance_interval: int = 4,
    search_interval: int = 32,
    pull: float = 0.0,
) -> dict[str, Any]:
    """As fields of a Recipe. The defaults are those of new weights."""
    return {f"soap_{name}": value for name, value in locals().items()}


def _soap_of_a_fine_tuning(stored: dict[str, Any], train: Subset) -> dict[str, Any]:
    data, rows = train
    costs = data.edge_count[rows] + data.atom_count[rows]
    natural = min(max(round(3 * math.sqrt(costs.sum()) / costs.mean()), 1), len(rows))
    usual_batch = max(natural, min(2 if costs.mean() > 5000 else 4, math.ceil(len(rows) / 8)))
    is_adapted = stored["keep_general"] and stored["sync_every"] == 1 and not stored["from_scratch"]
    batch = min(stored["batch_size"], len(rows))
    growth = 1.0 if "batch_size" in stored["by_recipe"] else batch / usual_batch
    if not is_adapted or growth <= 1:
        return _soap(momentum=0.95, damping=2.0)
    steps = stored["epochs"] * math.ceil(len(rows) / batch)
    is_held_back = stored["replay_data_path"] or stored["population_mode"]
    sharpness = 0.0
    if stored["scheduler"] in ("linear", "cosine") and not is_held_back:
        shortage = min(max(min(growth, 2000 / steps), 1), 4)
        sharing = min((round(stored.get("odds", 1.0), 1) - 1) / 2, 1)
        sharpness = math.log(shortage, 4) * min(max(steps / 100 - 1, 0), 1) * sharing
    doublings = round(math.log2(min(growth, 8)))
    return _soap(
        momentum=1 - 0.05 / 2.5**sharpness,
        damping=2.0 / 40**sharpness,
        covariance_interval=max(4 >> doublings, 1),
        search_interval=32 >> doublings,
        pull=sharpness * 3.2 / steps / stored["lr"],
    )
