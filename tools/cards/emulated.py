"""The program with a card's kernels, rounding and defaults, on the CPU.

python -m tools.cards.emulated [the arguments of python -m mpi_train]
"""

import contextlib
import sys
from collections.abc import Iterator
from unittest import mock

import torch

from mpi_train.cli.main import run_program
from mpi_train.devices import select
from mpi_train.devices.device import Device
from mpi_train.devices.precision import Precision


class EmulatedCard(Device):
    kind = "emulated card"

    def describe(self) -> str:
        return f"{self.kind} on the {super().describe()}"

    def multiplies_natively(self, dtype: torch.dtype) -> bool:
        return True


@contextlib.contextmanager
def emulating_a_card() -> Iterator[None]:
    with (
        mock.patch.object(select, "_open", lambda *_: EmulatedCard()),
        mock.patch.object(select, "Precision", lambda dtype, emulated: Precision(dtype, True)),
    ):
        yield


if __name__ == "__main__":
    with emulating_a_card():
        sys.exit(run_program())
