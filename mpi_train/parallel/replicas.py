"""Keeping the ranks' copies of the weights identical, whatever hardware updates them."""

import torch
from torch import Tensor

from mpi_train.console import logger
from mpi_train.parallel.group import Group
from mpi_train.records import Floats


class Replicas:
    """The update is written to give the same bits everywhere. This is the net under that."""

    def __init__(self, group: Group, weights: Tensor) -> None:
        self.group, self.weights = group, weights
        self._has_warned = False

    def checksum(self) -> int:
        """Of the bits. Integer sums wrap around, so the order of the terms does not matter."""
        if self.group.size == 1:
            return 0
        return int(self.weights.view(torch.int32).sum(dtype=torch.int32))

    def align(self, checksums: Floats) -> None:
        """Gives all ranks rank 0's weights where their `checksums` [ranks] differ. Collective."""
        if (checksums == checksums[0]).all():
            return
        if self.group.is_root and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The ranks' devices round the update differently. Rank 0's weights are sent to "
                "the others whenever they differ, which adds to the traffic. If that is every "
                "step, --sync_every avoids it."
            )
        on_host = self.weights.to("cpu", copy=True)
        self.group.broadcast_array(on_host.numpy())
        self.weights.copy_(on_host)
