"""Setting a starting model's reference energies for the training data, and saying what was done."""

from typing import NamedTuple

import numpy as np

from mpi_train.config.accept import Doubts
from mpi_train.config.references import ReferenceChoice
from mpi_train.console import logger
from mpi_train.data.summary import symbols
from mpi_train.errors import InputError
from mpi_train.model.potential import Potential
from mpi_train.records import Floats
from mpi_train.startup.references.compositions import (
    ROUNDING,
    Compositions,
    fractions_of,
    occurring,
    open_directions,
)
from mpi_train.startup.references.refit import (
    OTHER_CODE,
    is_same_code,
    moved_towards,
    reference_change,
)

MOST_FORMULAS_NAMED = 5
UNMOVED = 0.05  # eV/atom


class Evidence(NamedTuple):
    """Labels less the starting model's predictions."""

    compositions: Compositions  # of the training frames whose energies are trusted
    residuals: Floats  # [frames], eV/atom
    of_atoms: dict[int, float]  # eV, of the isolated atoms, by atomic number


def adapt_references(
    model: Potential, evidence: Evidence, choice: ReferenceChoice, is_new: bool, doubts: Doubts
) -> None:
    """`is_new` says that the weights are untrained, so that they can learn any offset."""
    size = len(model.reference_energies)
    if max(choice.given, default=0) >= size:
        raise InputError(f"--reference_energies: the model has no {symbols([max(choice.given)])}.")
    compositions, residuals, _ = evidence
    earlier = fractions_of(model.record.fitted_compositions, size)
    change = np.zeros(size)
    if choice.refits and len(residuals):
        change = reference_change(compositions, residuals, earlier, is_needed=is_new)
    # What is settled after this: the data's compositions, and the earlier ones that have stayed.
    settled = np.vstack([compositions.fractions, earlier[np.abs(earlier @ change) <= UNMOVED]])
    is_free = occurring(settled) & choice.refits
    is_free[list(evidence.of_atoms)] = choice.refits
    is_free[list(choice.given)] = False

    fitted = change.copy()
    if choice.given:
        for number, value in choice.given.items():
            change[number] = value - model.reference_energies[number]
        change = moved_towards(change, np.eye(size)[:, is_free], settled, settled @ fitted)
        if not is_new and len(residuals):
            _check_given(evidence, change, fitted, doubts)
    # A general model's references for the data's own code are right for other compositions too.
    is_general = not is_new and not len(earlier) and is_same_code(residuals)
    if evidence.of_atoms:
        is_movable = is_free & ~(occurring(settled) & is_general)
        atoms, wanted = np.eye(size)[list(evidence.of_atoms)], [*evidence.of_atoms.values()]
        directions = open_directions(settled, is_movable)
        change = moved_towards(change, directions, atoms, np.array(wanted))
        is_free[list(evidence.of_atoms)] = False

    model.reference_energies = model.reference_energies + change
    for number, value in choice.given.items():
        model.reference_energies[number] = value  # to the last bit
    if choice.refits or choice.given:
        _report_change(change)
    _report_contradiction(model.record.fitted_compositions, earlier @ change, doubts)
    if choice.refits and not is_general:
        _report_undetermined(open_directions(settled, is_free))


def _check_given(evidence: Evidence, change: Floats, fitted: Floats, doubts: Doubts) -> None:
    given_error, own_error = (
        np.abs(evidence.residuals - evidence.compositions.per_atom(each)).mean()
        for each in (change, fitted)
    )
    if given_error > 2 * (own_error + OTHER_CODE):
        doubts.refuse(
            "reference_energies",
            f"With the values of --reference_energies, the starting model's energies are off by "
            f"{given_error:.3g} eV/atom, against {own_error:.2g} without them.",
            "A reference energy is not the energy of an isolated atom. Leave the values out, and "
            "add such atoms to the training data as frames with config_type=IsolatedAtom.",
        )


def _report_change(change: Floats) -> None:
    changes = [f"{symbols([int(z)])} {change[z]:+.3f}" for z in np.flatnonzero(change)]
    if changes:
        logger.info(f"Reference energies refitted, by (eV): {', '.join(changes)}")
    else:
        logger.info("The reference energies are kept, since a refit gives no clear gain.")


def _report_contradiction(formulas: tuple[str, ...], moves: Floats, doubts: Doubts) -> None:
    order = np.argsort(-np.abs(moves))[: (np.abs(moves) > UNMOVED).sum()]
    if len(order):
        named = ", ".join(f"{formulas[i]} by {moves[i]:+.3f}" for i in order[:MOST_FORMULAS_NAMED])
        doubts.warn(
            "The new energies contradict those that the model was trained on, as another DFT code "
            f"or other settings would. The energies of earlier compositions move: {named} eV/atom"
            f"{', and more' * (len(order) > MOST_FORMULAS_NAMED)}. If that is not meant, label all "
            "rounds with the same settings."
        )


def _report_undetermined(directions: Floats) -> None:
    undetermined = np.flatnonzero(np.linalg.norm(directions, axis=1) > ROUNDING)
    if len(undetermined):
        logger.info(
            f"The compositions leave the reference energies of {symbols(undetermined)} "
            "undetermined, so the energies of other compositions may be off by a constant. Other "
            "compositions, isolated atoms or values in --reference_energies would settle them."
        )
