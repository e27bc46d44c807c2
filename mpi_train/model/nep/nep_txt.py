"""Reading and writing nep.txt. docs/dev/nep.md has its layout."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from ase.data import atomic_numbers

from mpi_train.config.nep import HEAVIEST_TYPE, LIMITS
from mpi_train.config.train import LONGEST_CUTOFF
from mpi_train.errors import InputError
from mpi_train.model.nep.network import Network, Weights
from mpi_train.model.nep.shape import NepShape
from mpi_train.records import Floats

SATURATED = 20.0  # its tanh is 1 in float64
LARGEST_L = LIMITS["l_max"][0][1]
OTHER_MODELS = {
    "charge": "a model with charges (qNEP)",
    "dipole": "a model of dipoles",
    "polarizability": "a model of polarizabilities",
    "temperature": "a model that depends on the temperature",
    "vdw": "a model with a van der Waals term",
    "spin": "a model with spins",
    "ilp": "a hybrid with an interlayer potential",
}


class NepFile(NamedTuple):
    shape: NepShape
    most_neighbours: tuple[int, int]
    weights: Weights  # `hidden` acts on the scaled descriptors
    scaler: Floats  # [descriptors]
    references: Floats  # [types], eV


def as_nep_txt(network: Network) -> bytes:
    """With the whitening folded in, and the reference energies in the bias and one neuron."""
    shape, scaler = network.shape, network.scaler.numpy()
    radial, angular, hidden, output, bias = (own.detach().numpy() for own in network.weights())
    references = network.reference_energies[network.types.numpy()]
    if shape.has_reference_neuron or np.ptp(references):
        hidden = np.pad(hidden, ((0, 0), (0, 1), (0, 0)))
        hidden[:, -1, -1] = SATURATED
        output = np.column_stack([output, references - references[0]])
    numbers = [
        part
        for own, last in zip(hidden, output, strict=True)
        for part in (own[:, :-1] / scaler, -own[:, -1], last)
    ]
    curves = (own.transpose(2, 3, 0, 1) for own in (radial, angular))
    numbers += [-bias - references[0], *curves, scaler]
    header = [
        ("nep4_zbl" if shape.zbl else "nep4", len(shape.types), *shape.types),
        *[("zbl", shape.zbl_inner, shape.zbl)] * bool(shape.zbl),
        ("cutoff", shape.cutoff, shape.threebody_cutoff, *network.most_neighbours),
        ("n_max", *shape.n_max),
        ("basis_size", *shape.basis_size),
        ("l_max", *shape.l_max),
        ("ANN", output.shape[1], 0),
    ]
    lines = [" ".join(str(word).removesuffix(".0") for word in words) for words in header]
    # Folded weights cancel each other in part, so GPUMD's eight digits would lose some.
    lines += [f"{value:22.14e}" for part in numbers for value in part.ravel()]
    return "\n".join([*lines, ""]).encode()


def parse_nep_txt(text: str, name: str) -> NepFile:
    lines = Lines(text, name)
    shape, most_neighbours, has_own_biases = _header(lines)
    types, units, size = len(shape.types), shape.units, shape.descriptors
    curves = [
        (n + 1, k + 1, types, types) for n, k in zip(shape.n_max, shape.basis_size, strict=True)
    ]
    of_type = units * (size + 2) + has_own_biases
    sizes = [types * of_type, 1, *map(math.prod, curves), size]
    networks, bias, radial, angular, scaler = np.split(
        lines.rest(sum(sizes)), np.cumsum(sizes[:-1])
    )
    ends = units * np.array([size, size + 1, size + 2])
    matrix, biases, output, own_bias = np.split(networks.reshape(types, -1), ends, axis=1)
    hidden = np.concatenate([matrix.reshape(types, units, size), -biases[:, :, None]], axis=2)
    references = -bias - own_bias.sum(axis=1)
    if units > 1 and not hidden[:, -1, :-1].any() and (hidden[:, -1, -1] == SATURATED).all():
        shape = dataclasses.replace(shape, has_reference_neuron=True)
        references, hidden, output = references + output[:, -1], hidden[:, :-1], output[:, :-1]
    radial, angular = (
        own.reshape(dimensions).transpose(2, 3, 0, 1)
        for own, dimensions in zip((radial, angular), curves, strict=True)
    )
    weights = Weights(*map(torch.from_numpy, (radial, angular, hidden, output, np.zeros(1))))
    return NepFile(shape, most_neighbours, weights, scaler, references)


class Lines:
    """Those that are not blank, one after the other. Errors name the latest."""

    def __init__(self, text: str, name: str) -> None:
        numbered = enumerate(text.split("\n"), 1)
        self._lines = ((number, line.split()) for number, line in numbered if line.strip())
        self._name, self._number, self._is_ended = name, 0, text.endswith("\n")

    def words(self) -> list[str]:
        self._number, words = next(self._lines, (self._number + 1, []))
        return words

    def values(self, key: str, *kinds: Callable[[str], float], variant: str = "") -> list[Any]:
        """The numbers after `key`. More of them than `kinds` mean `variant`."""
        first, *words = self.words() or ["the file's end"]
        if first != key:
            raise self.damaged(f"`{key}` is expected, but there is {first[:30]!r}")
        if variant and len(words) > len(kinds):
            raise self.unsupported(variant)
        return self.converted(words, kinds, f"`{key}` needs {len(kinds)} numbers, none negative")

    def converted(
        self, words: list[str], kinds: tuple[Callable[[str], float], ...], fault: str
    ) -> list[Any]:
        try:
            values = [kind(word) for kind, word in zip(kinds, words, strict=True)]
        except ValueError:
            raise self.damaged(fault) from None
        if not all(0 <= value < math.inf for value in values):
            raise self.damaged(fault)
        return values

    def rest(self, count: int) -> Floats:
        values: list[float] = []
        for self._number, words in self._lines:  # noqa: B020
            try:
                (value,) = map(float, words)
            except ValueError:
                value = math.nan
            if not math.isfinite(value):
                raise self.damaged(f"{' '.join(words)[:30]!r} is not one finite number")
            if len(values) == count:
                raise self.damaged(f"the header calls for {count:,} numbers, but more follow")
            values.append(value)
            last = words[0]
        if len(values) < count:
            raise self.damaged(f"the file ends after {len(values):,} of its {count:,} numbers")
        if not self._is_ended and not re.search(r"[eE][-+]\d\d+$", last):
            raise self.damaged("the last number has no line end, and may have been cut off")
        return np.array(values)

    def damaged(self, finding: str) -> InputError:
        return InputError(
            f"{self._name}, line {self._number}: {finding}. The file is damaged: copy it again."
        )

    def unsupported(self, variant: str) -> InputError:
        return InputError(
            f"{self._name}, line {self._number}: this is {variant}, which mpi_train does not "
            "evaluate. Use GPUMD for it, or train a plain NEP4 with --model nep."
        )


def _header(lines: Lines) -> tuple[NepShape, tuple[int, int], bool]:
    """The shape, the neighbour counts, and whether each type has a bias of its own."""
    kind, *words = lines.words()
    version, *parts = kind.split("_")
    for part in parts:
        if part != "zbl":
            raise lines.unsupported(
                f"{kind[:40]}, {OTHER_MODELS.get(part.rstrip('0123'), 'a variant')}"
            )
    if version not in ("nep4", "nep5"):
        raise lines.unsupported(f"{kind[:40]}, another version of NEP")
    types = tuple(words[1:])
    are_elements = all(0 < atomic_numbers.get(symbol, 0) <= HEAVIEST_TYPE for symbol in types)
    if not (types and are_elements and words[0] == str(len(set(types))) == str(len(types))):
        raise lines.damaged("the number of types must be followed by as many elements, up to Pu")
    inner = outer = 0.0
    if parts:
        inner, outer = lines.values("zbl", float, float, variant="ZBL with typewise cutoffs")
        if not outer:
            raise lines.unsupported("ZBL with its own parameters for each pair of types")
        if inner >= outer:
            raise lines.damaged("ZBL's inner cutoff must be below its outer one")
    radial, angular, *counts = lines.values(
        "cutoff", float, float, int, int, variant="a model with typewise cutoffs"
    )
    if not (angular > 0 and outer <= angular <= radial <= LONGEST_CUTOFF):
        raise lines.damaged("the cutoffs must not fall from ZBL's over the angular to the radial")
    n_max, basis_size = (tuple(lines.values(key, int, int)) for key in ("n_max", "basis_size"))
    key, *words = lines.words() or [""]
    fault = f"`l_max` is expected, with a degree from 2 to {LARGEST_L} and its switches"
    degree, four, five, *newer = *lines.converted(words, (int,) * len(words), fault), 0, 0, 0
    if key != "l_max" or not 2 <= degree <= LARGEST_L or four > 2 or five > 1:
        raise lines.damaged(fault)
    if any(newer):
        raise lines.unsupported("a model with the four-body terms q_112, q_123, q_233 or q_134")
    units, second = lines.values("ANN", int, int)
    if second:
        raise lines.unsupported("a model with two hidden layers")
    if not units:
        raise lines.damaged("there must be a neuron")
    sizes = n_max, basis_size, (degree, 2 * bool(four), five), units
    shape = NepShape(types, radial, angular, *sizes, zbl=outer, zbl_inner=inner)
    return shape, (counts[0], counts[1]), version == "nep5"
