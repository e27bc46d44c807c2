"""How often `energy_offsets` is wrong, on one code's data that is split into files in many ways."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from mpi_train.config.accept import Doubts
from mpi_train.config.hardware import HardwareOptions
from mpi_train.data.dataset import Dataset, Subset
from mpi_train.devices.device import Device
from mpi_train.errors import InputError
from mpi_train.inference.evaluator import evaluator_on
from mpi_train.model.files import read_model
from mpi_train.records import Integers
from mpi_train.startup.labels import offsets
from mpi_train.startup.references.residuals import Residuals, residuals_of
from tools.benchmarks.runs import Benchmark, Rows, read_set

SETS = ("silicon", "molybdenum", "water30", "pbte", "water", "alkali", "mptrj")
SHIFT, SIZE = 0.3, 119  # eV/atom; max_z + 1


def splits(data: Dataset) -> Iterator[tuple[str, list[Integers]]]:
    """Each with its files' rows. Unless it is named `same`, its last file is to be shifted."""
    random, rows = np.random.RandomState(0), np.arange(len(data))
    kinds = [rows[data.config_type == kind] for kind in np.unique(data.config_type)]
    twos, tens = (np.split(rows, rows[size::size]) for size in (2, 10))
    yield from (("same", files[:100]) for files in (twos, tens, kinds) if len(files) > 1)
    for files in (kinds, tens):
        pairs = list(combinations(files, 2))
        yield from (("same", list(pairs[n])) for n in random.permutation(len(pairs))[:10])
    for name, size in [("half", len(rows) // 2), ("ten", 10), ("four", 4), ("two", 2)] * 3:
        order = random.permutation(rows)
        yield name, [order[size:], order[:size]]


def errors_of(
    data: Dataset, residuals: Residuals, files: list[Integers], shift: float
) -> offsets.Errors:
    place, energy = data.place.copy(), residuals.energy.copy()
    for number, rows in enumerate(files):
        place[rows, 0] = number
    energy[files[-1]] += shift
    data = dataclasses.replace(data, place=place, texts=list(map(str, range(len(files)))))
    whole = offsets.Errors(Subset.whole(data), residuals._replace(energy=energy))
    return whole.select(np.concatenate(files))


def survey(data: Dataset, residuals: Residuals) -> str:
    tried, refused = Counter[str](), Counter[str]()
    for name, files in splits(data):
        tried[name] += 1
        errors = errors_of(data, residuals, files, SHIFT * (name != "same"))
        try:
            offsets.check_offsets([errors], SIZE, Doubts(()))
        except InputError:
            refused[name] += 1
    return "refused: " + ", ".join(f"{name} {refused[name]}/{tried[name]}" for name in tried)


def refusals(bench: Benchmark) -> Rows:
    """Files that are the same should pass, and a shifted part should not."""
    evaluator = evaluator_on(Device(), read_model(bench.model), HardwareOptions())
    for name in bench.sets or SETS:
        data = read_set(bench.file(name), bench.flags)
        for start, predicted in {"scratch": None, "the model": evaluator.predict(data)}.items():
            found = survey(data.dataset, residuals_of(data, predicted))
            yield {"data": name, "from": start, "": found}


CASES = (refusals,)
