"""Carrying a stored run over to another plan, and so perhaps to another batch."""

import math
from typing import Any

import torch

from mpi_train.run_folder.checkpoints import Checkpoint, change_progress
from mpi_train.startup.recipe.choice import with_plan
from mpi_train.startup.recipe.plan import Planned


def under_another_plan(saved: Checkpoint, planned: Planned, frames: int) -> Checkpoint:
    """The epoch goes on at the same frame, or less than a batch before it."""
    before, state = saved.identity.recipe, saved.state
    recipe = with_plan(before, planned)
    old, new = (min(own.batch_size, frames) for own in (before, recipe))
    steps = math.ceil(frames / new) / math.ceil(frames / old)

    def recounted(progress: dict[str, Any]) -> dict[str, Any]:
        # With the validation frames, an epoch's batches are equal parts of it.
        part = steps if progress["held_out_until"] else old / new
        return progress | {
            "step": min(math.floor(progress["step"] * part + 1e-9), math.ceil(frames / new)),
            "raised_at_step": math.floor(progress["raised_at_step"] * steps + 1e-9),
        }

    if state is not None:
        change_progress(state, recounted)
        if recipe.sync_every > 1 or before.sync_every > 1:  # the outer step starts anew
            weights = state["tensors"]["weights"]
            state["tensors"]["outer_anchor"] = weights
            state["tensors"]["outer_momentum"] = {
                name: torch.zeros_like(part) for name, part in weights.items()
            }
    return saved._replace(identity=saved.identity._replace(recipe=recipe))
