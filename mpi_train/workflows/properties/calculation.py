"""Every property of every structure by every model, shared among the ranks.

A task runs whole on one rank with a calculator of its own, so it is the same on any number of them.
"""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ase import Atoms

from mpi_train.calculator import Calculator
from mpi_train.config.accept import Doubts
from mpi_train.config.properties import CALCULATIONS, PropertiesConfig
from mpi_train.devices.device import Device
from mpi_train.errors import InputError
from mpi_train.inference.prediction import load_models
from mpi_train.model.potential import Potential, require_known_elements
from mpi_train.parallel.group import Group
from mpi_train.progress_bar import ProgressBar
from mpi_train.simulation.guards import SimulationFailed, guarding_the_geometry
from mpi_train.simulation.relaxation import relaxed
from mpi_train.tables import Row
from mpi_train.workflows.properties.elasticity import elastic_tensor, equation_of_state
from mpi_train.workflows.properties.hot_run import hot_run
from mpi_train.workflows.properties.models import Model, labels_of
from mpi_train.workflows.properties.phonons import phonons
from mpi_train.workflows.properties.results import NoValue, committee_result, empty_result
from mpi_train.workflows.properties.structures import Structure, describe_relaxed
from mpi_train.workflows.properties.vacancies import pure_element, remove_atom, reservoirs

EXTRA = ("phonopy", "spglib")
# The kinds of structure that have each property, and what to call it.
APPLIES_TO = {
    "equation_of_state": (("crystal",), "equation of state"),
    "elastic_tensor": (("crystal",), "elastic tensor"),
    "phonons": (("crystal", "slab", "wire"), "phonon bands"),
    "vacancies": (("crystal", "slab", "wire"), "vacancy energy"),
    "hot_run": (("crystal", "slab", "wire", "molecule"), "hot run"),
}


class Task(NamedTuple):
    member: int
    structure: int
    name: str = "relaxation"  # or one of CALCULATIONS
    element: str = ""  # of a vacancy


class Relaxed(NamedTuple):
    atoms: Atoms
    values: Row


Outcomes = dict[Task, Any]  # each task's result, or its NoValue


def require_extra() -> None:
    if absent := [name for name in EXTRA if importlib.util.find_spec(name) is None]:
        raise InputError(
            "properties needs the extra mpi-train[properties]. Install it on every host with "
            f"`pip install {' '.join(absent)}`."
        )


def calculate_properties(
    group: Group,
    models: Sequence[Model],
    structures: Sequence[Structure],
    config: PropertiesConfig,
    device: Device,
) -> list[Row]:
    """A result per structure and model, the models varying fastest, on every rank. Collective."""
    paths = (str(path) for model in models for path in model.paths)
    members = [own.model for own in load_models(group, paths)]
    candidates = [*structures, *_pure_elements(structures, config)]
    outcomes = group.from_root(lambda: _refusals(members, candidates, len(structures), config))

    def outcome_of(task: Task) -> Relaxed | Row | NoValue:
        calculator = Calculator.for_models([members[task.member]], device, config, config.accept)
        given = candidates[task.structure]
        try:
            if task.name == "relaxation":
                return _relax(given.atoms, calculator, config)
            atoms = outcomes[Task(task.member, task.structure)].atoms
            repeats = given.repeats(config.supercell_width)
            return _calculate(task, atoms, calculator, repeats, config)
        except (NoValue, SimulationFailed) as failure:
            return NoValue(str(failure))  # without its frames and their models

    tasks = [Task(m, s) for s in range(len(candidates)) for m in range(len(members))]
    outcomes |= _share(group, [t for t in tasks if t not in outcomes], outcome_of, "Relaxing")
    tasks = list(_tasks(structures, len(members), outcomes, config))
    outcomes |= _share(group, tasks, outcome_of, "Calculating properties")

    results = []
    for index, structure in enumerate(structures):
        by_member = (_result(m, index, candidates, outcomes, config) for m in range(len(members)))
        for model, label in zip(models, labels_of(models), strict=True):
            own = [next(by_member) for _ in model.paths]
            values = own[0] if len(own) == 1 else committee_result(own)
            results.append(_heading(model, label, structure, config) | values)
    return results


def _share(group: Group, tasks: list[Task], work: Callable[[Task], Any], title: str) -> Outcomes:
    """Deals them out in turn, so those of a kind should stand together. Collective."""
    own = len(tasks[group.rank :: group.size])

    def counted(task: Task) -> tuple[Task, Any]:
        outcome = work(task)
        progress.advance()
        return task, outcome

    with ProgressBar(title, "tasks", is_shown=group.is_root, total=own) as progress:
        return group.broadcast(dict(group.map(counted, tasks)))


def _pure_elements(structures: Sequence[Structure], config: PropertiesConfig) -> list[Structure]:
    """Those that the vacancies need, unless the user has given them."""
    needed = sorted(
        {
            element
            for index, structure in enumerate(structures)
            for element in structure.elements
            if _is_wanted("vacancies", structure, config)
            and not reservoirs(index, element, structures)
        }
    )
    return [structure for structure in map(pure_element, needed) if structure is not None]


def _refusals(
    members: list[Potential], structures: list[Structure], given: int, config: PropertiesConfig
) -> Outcomes:
    """The relaxations that cannot begin. If that is all of the `given` ones, it is an error."""
    refusals: Outcomes = {}
    doubts = Doubts(config.accept)
    for index, (name, atoms) in enumerate(structures):
        for number, member in enumerate(members):
            try:
                require_known_elements(member, atoms.numbers, name, doubts)
            except InputError as error:
                refusals[Task(number, index)] = NoValue(str(error))
    if sum(task.structure < given for task in refusals) == given * len(members):
        raise InputError(str(refusals[Task(0, 0)]))
    return refusals


def _is_wanted(name: str, structure: Structure, config: PropertiesConfig) -> bool:
    return structure.kind in APPLIES_TO[name][0] and name not in config.skip


def _tasks(
    structures: Sequence[Structure], members: int, outcomes: Outcomes, config: PropertiesConfig
) -> Iterator[Task]:
    for name in CALCULATIONS:
        for index, structure in enumerate(structures):
            if not _is_wanted(name, structure, config):
                continue
            for element in structure.elements if name == "vacancies" else [""]:
                for member in range(members):
                    if isinstance(outcomes[Task(member, index)], Relaxed):
                        yield Task(member, index, name, element)


def _relax(atoms: Atoms, calculator: Calculator, config: PropertiesConfig) -> Relaxed:
    atoms = relaxed(atoms, calculator, config.fmax, config.relax_steps, with_cell=True)
    return Relaxed(atoms.copy(), describe_relaxed(atoms))


@guarding_the_geometry()
def _calculate(
    task: Task, atoms: Atoms, calculator: Calculator, repeats: list[int], config: PropertiesConfig
) -> Row:
    match task.name:
        case "equation_of_state":
            return equation_of_state(atoms, calculator, config)
        case "elastic_tensor":
            return elastic_tensor(atoms, calculator, config)
        case "phonons":
            return phonons(atoms, calculator, repeats)
        case "vacancies":
            return remove_atom(atoms, calculator, task.element, repeats, config)
        case _:
            return hot_run(atoms, calculator, repeats, config)


def _result(
    member: int,
    index: int,
    structures: list[Structure],
    outcomes: Outcomes,
    config: PropertiesConfig,
) -> Row:
    result, structure = empty_result(), structures[index]
    missing, not_tried = result["missing"], result["not_tried"]
    if isinstance(relaxation := outcomes[Task(member, index)], NoValue):
        missing["relaxation"] = str(relaxation)
    else:
        result |= relaxation.values
        if result["cell_lengths"] is None:
            tilted = f"The cell was held fixed, since the {structure.kind} is not along x, y or z."
            missing["cell"] = tilted if structure.atoms.pbc.any() else "A molecule has no cell."
    for name in reversed(CALCULATIONS):
        kinds, noun = APPLIES_TO[name]
        if structure.kind not in kinds:
            missing[name] = f"A {structure.kind} has no {noun}."
        elif name in config.skip:
            missing[name] = "It was left out by --skip."
            not_tried.append(name)
        elif "relaxation" in missing:
            missing[name] = "It needs the relaxed structure."
            not_tried.append(name)
        elif name == "vacancies":
            _add_vacancies(result, member, index, structures, outcomes)
        elif isinstance(outcome := outcomes[Task(member, index, name)], NoValue):
            missing[name] = str(outcome)
        else:
            result |= outcome
    return result


def _add_vacancies(
    result: Row, member: int, index: int, structures: list[Structure], outcomes: Outcomes
) -> None:
    elements, reasons = structures[index].elements, []
    result |= {"vacancy_energy": dict.fromkeys(elements), "vacancies": {}}
    for element in elements:
        forms = reservoirs(index, element, structures)
        potentials = {
            structures[form].name: relaxation.values["energy_per_atom"]
            for form in forms
            if isinstance(relaxation := outcomes[Task(member, form)], Relaxed)
        }
        removal = outcomes[Task(member, index, "vacancies", element)]
        if isinstance(removal, NoValue):
            reasons.append(f"{element}: {removal}")
        elif not potentials:
            problem = "could not be relaxed" if forms else "is not known"
            reasons.append(
                f"The structure of pure {element} {problem}. Add its crystal to --structure_path."
            )
        else:
            source = min(potentials, key=potentials.__getitem__)
            potential = {"chemical_potential": potentials[source], "pure_element": source}
            result["vacancies"][element] = removal | potential
            result["vacancy_energy"][element] = removal["removal_energy"] + potentials[source]
    if reasons:
        result["missing"]["vacancies"] = " ".join(reasons)


def _heading(model: Model, label: str, structure: Structure, config: PropertiesConfig) -> Row:
    files = zip(model.paths, model.digests, strict=True)
    return {
        "name": model.name,
        "label": label,
        "files": [{"path": str(path), "sha256": digest} for path, digest in files],
        "is_start": model.is_start,
        "start": model.start,
        "notes": model.notes,
        "structure": structure.name,
        "formula": structure.atoms.get_chemical_formula("metal"),
        "kind": structure.kind,
        "atoms": len(structure.atoms),
        "supercell": structure.repeats(config.supercell_width),
    }
