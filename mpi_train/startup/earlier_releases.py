"""What runs of releases 0.1 and 0.2 did not store, and only their data can tell.

It is worked out once, and stored from then on. The numbers here are those releases' own, and must
not follow today's recipe.
"""

import math
from typing import Any

import numpy as np

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Dataset, Subset
from mpi_train.data.loading import LoadedData, digest_in_0_2
from mpi_train.data.readers.notes import NEW_FRAMES
from mpi_train.optim.soap_settings import SoapSettings
from mpi_train.run_folder.checkpoint_layout import Checkpoint
from mpi_train.startup.frame_list import Refound
from mpi_train.startup.holding_out import draw_uses
from mpi_train.startup.labels.review import Review
from mpi_train.startup.splits import FITTED
from mpi_train.startup.stored_settings import BY_RECIPE

Digests = dict[str, str | None]  # by option


def renew_digests(saved: Checkpoint, config: TrainConfig, today: Digests) -> Digests:
    """The run's, but today's for unchanged data whose files release 0.2 listed otherwise."""
    stored = saved.identity.digests
    return stored | {
        name: digest
        for name, digest in today.items()
        if not saved.frames
        and digest not in (None, stored[name])
        and digest_in_0_2(getattr(config, name)) == stored[name]
    }


def frames_then(
    loaded: dict[str, LoadedData], config: TrainConfig, review: Review
) -> dict[str, Refound]:
    """By option. The split is drawn again, among the frames that had labels then."""
    is_first = review.is_from_format_1
    datasets = {name: loaded[name].dataset for name in FITTED if name in loaded}
    rows = {name: np.flatnonzero(~data.is_new_since_0_2) for name, data in datasets.items()}
    labelled = {name: _labelled_then(data, is_first) for name, data in datasets.items()}
    also_held_out = rows["train_data_path"][review.also_held_out]
    uses = draw_uses(labelled, also_held_out, config, keeps_elements=not is_first)
    found = {name: Refound(uses[name], rows[name], [], []) for name in datasets}
    for name, own in found.items():
        notes = loaded[name].notes
        for what, place in ((notes.changes if is_first else {}) | notes.corrections).items():
            (own.passed_over if what == NEW_FRAMES else own.corrected).append(f"{place}: {what}")
    return found


def _labelled_then(data: Dataset, is_from_format_1: bool) -> Subset:
    had_label = ~data.is_new_since_0_2 & (data.has_label.any(axis=1) | data.was_label_in_0_2)
    had_label = ~data.is_newly_read if is_from_format_1 else had_label
    return Subset(data, np.flatnonzero(had_label & ~data.isolated_atom))


def soap_settings_then(stored: dict[str, Any], train: Subset, is_whitened: bool) -> SoapSettings:
    if not is_whitened:
        return SoapSettings(0.9, 1e-3, 4, 32, 0.0)
    is_adapted = stored["keep_general"] and stored["sync_every"] == 1 and not stored["from_scratch"]
    batch = min(stored["batch_size"], len(train.rows))
    growth = 1.0 if "batch_size" in stored[BY_RECIPE] else batch / _default_batch(train)
    if not is_adapted or growth <= 1:
        return SoapSettings(0.95, 2.0, 4, 32, 0.0)
    steps = stored["epochs"] * math.ceil(len(train.rows) / batch)
    is_held_back = stored["replay_data_path"] or stored["population_mode"]
    sharpness = 0.0
    if stored["scheduler"] in ("linear", "cosine") and not is_held_back:
        shortage = min(max(min(growth, 2000 / steps), 1), 4)
        sharing = min((round(stored.get("odds", 1.0), 1) - 1) / 2, 1)
        sharpness = math.log(shortage, 4) * min(max(steps / 100 - 1, 0), 1) * sharing
    doublings = round(math.log2(min(growth, 8)))
    return SoapSettings(
        momentum=1 - 0.05 / 2.5**sharpness,
        damping=2.0 / 40**sharpness,
        covariance_interval=max(4 >> doublings, 1),
        search_interval=32 >> doublings,
        pull=sharpness * 3.2 / steps / stored["lr"],
    )


def _default_batch(train: Subset) -> int:
    data, rows = train
    costs = data.edge_count[rows] + data.atom_count[rows]
    natural = min(max(round(3 * math.sqrt(costs.sum()) / costs.mean()), 1), len(rows))
    return max(natural, min(2 if costs.mean() > 5000 else 4, math.ceil(len(rows) / 8)))
