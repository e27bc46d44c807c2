"""The first embeddings of a new model."""

import pytest
import torch
from ase.data import atomic_numbers

from mpi_train.model.m3gnet.initial_weights import with_likeness


def embeddings(elements):
    generator = torch.Generator().manual_seed(0)
    unrelated = torch.randn(95, 4096, generator=generator, dtype=torch.float64)
    return unrelated, with_likeness(unrelated, elements, generator)


@pytest.mark.parametrize(
    "symbols", [("K", "Rb", "F"), ("Fe", "Co", "O"), ("Br", "I", "Cs"), ("Nd", "Sm", "N")]
)
def test_among_many_elements_kin_are_alike_and_strangers_are_not(symbols):
    first, kin, stranger = embeddings(80)[1][[atomic_numbers[symbol] for symbol in symbols]]
    assert (first * first).mean() == pytest.approx(1, abs=0.1)
    assert (first * kin).mean() > 0.6 and abs((first * stranger).mean()) < 0.1


def test_few_elements_stay_unrelated():
    assert torch.equal(*embeddings(4))
