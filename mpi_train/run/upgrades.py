"""Bringing an older checkpoint to the present format, so that no other code knows of formats."""

import json
from collections.abc import Callable
from typing import Any

FORMAT = 2

Stored = dict[str, Any]  # a checkpoint's content, with "identity" parsed

# A run of format 1 may still be given these, since today's readers ask for them.
READING_SINCE_FORMAT_1: dict[str, Any] = {
    "energy_unit": None,
    "length_unit": None,
    "forces_unit": None,
    "stress_order": "voigt",
    "type_map": [],
    "head": None,
}
# The options that are newer than format 1, with the values that describe what its runs did.
OPTIONS_SINCE_FORMAT_1: dict[str, Any] = {
    "accept": [],
    "max_force": None,
    "keep_general": False,
    "energy_loss_growth": 1.0,
    "offset_per_file": False,
    **READING_SINCE_FORMAT_1,
}
# Likewise for the fields of Progress.
PROGRESS_SINCE_FORMAT_1: dict[str, Any] = {"start": {}}


def upgrade(stored: Stored) -> None:
    """In place."""
    for number in range(stored["format"], FORMAT):
        UPGRADES[number](stored)


def _from_format_1(stored: Stored) -> None:
    settings = stored["identity"]["settings"]
    settings |= OPTIONS_SINCE_FORMAT_1 | {"reference_energies": [settings["reference_energies"]]}
    stored["identity"]["review"] = {"is_from_format_1": True}  # it used every label as it was
    settings["by_recipe"] += ["keep_general", "energy_loss_growth"]
    stored["whitening"] = {}
    _change_progress(stored["state"], _progress_from_format_1)


def _progress_from_format_1(progress: dict[str, Any]) -> dict[str, Any]:
    """With no start to compete, a best_epoch of 0 still means that there is no best model yet."""
    return progress | PROGRESS_SINCE_FORMAT_1


UPGRADES = {1: _from_format_1}  # each leads to the next format


def _change_progress(
    state: dict[str, Any], changed: Callable[[dict[str, Any]], dict[str, Any]]
) -> None:
    """The run's own record, and in a population, both of each member's."""
    population = state.get("population")
    for owner in (state, *(population["members"] if population else ())):
        owner["progress"] = json.dumps(changed(json.loads(owner["progress"])))
    if population:
        ledger = json.loads(population["ledger"])
        ledger["members"] = [changed(progress) for progress in ledger["members"]]
        population["ledger"] = json.dumps(ledger)
