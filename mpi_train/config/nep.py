"""The options of a NEP's shape, and the limits that GPUMD's programs set to them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mpi_train.config.option import free_option

MOST_DESCRIPTORS, HEAVIEST_TYPE = 103, 94
# The lowest and highest of each value. GPUMD's arrays have fixed sizes.
LIMITS = {
    "cutoff": [(3, 10)],
    "threebody_cutoff": [(3, 10)],
    "n_max": [(0, 12), (0, 8)],
    "basis_size": [(0, 16), (0, 16)],
    "l_max": [(2, 8), (0, 2), (0, 1)],
    "units": [(1, 120)],
    "zbl": [(1, 3)],
}


@dataclass(frozen=True, kw_only=True)
class NepOptions:
    """A NEP's shape, as in nep.in"""

    # Like --units, these are compared with the model's own values.
    types: tuple[str, ...] = free_option((), "Default: the data's elements, or the start's.")
    n_max: tuple[int, ...] = free_option((), "Default: 4 8.", repeatable=False)
    basis_size: tuple[int, ...] = free_option((), "Default: 8 8.", repeatable=False)
    l_max: tuple[int, ...] = free_option((), "Default: 4 2 0.", repeatable=False)
    zbl: float | None = free_option(
        None, "In Å; 0 is off. Default: the data's shortest distance.", at_least=0
    )


def whole_l_max(given: tuple[int, ...]) -> tuple[int, ...]:
    """As nep.txt has it. nep.in may leave out switches, and write the four-body one as 1."""
    whole = (*given, *(4, 2, 0)[len(given) :]) if given else ()
    return (whole[0], 2, *whole[2:]) if whole[1:2] == (1,) else whole


def faults_of_shape(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Those of some options of a new NEP, by name, in words that follow the name."""
    from ase.data import atomic_numbers  # here, since --help should not wait for NumPy

    for name in filter(values.get, LIMITS):
        own, limits = values[name], LIMITS[name]
        own = own if isinstance(own, tuple) else (own,)
        pairs = zip(own, limits, strict=False)
        if len(own) != len(limits) or not all(low <= x <= high for x, (low, high) in pairs):
            ranges = " and one ".join(f"from {low} to {high}" for low, high in limits)
            yield name, f"needs a number {ranges}, or GPUMD could not read the model"
    types = values.get("types", ())
    for symbol in types:
        if not 0 < atomic_numbers.get(symbol, 0) <= HEAVIEST_TYPE or types.count(symbol) > 1:
            yield "types", f"needs different elements from H to Pu, but has {symbol[:20]!r}"
    if (angular := values.get("threebody_cutoff", 0)) > (radial := values.get("cutoff", 10)):
        yield "cutoff", f"gives {radial:g} Å, which is below the angular cutoff, {angular:g} Å"
