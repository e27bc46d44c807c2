"""Errors after which a card must not be used again."""

import contextlib
from collections.abc import Iterator

from mpi_train.devices.device import Device
from mpi_train.errors import RunError

# torch_npu raises this once, when an operation fails in its queue. From then on it drops every
# operation without an error, and copies to the host return whatever the memory held.
QUEUE_FAILURE = "The Inner error is reported as above"

_lost_cards: dict[str, str] = {}  # the message for each, for the life of the process


class DeviceLost(RunError):
    """No later result of this card can be trusted."""


@contextlib.contextmanager
def using(device: Device) -> Iterator[None]:
    """Surrounds work on `device` whose errors someone may catch in order to go on."""
    card = str(device.torch_device)
    if card in _lost_cards:
        raise DeviceLost(_lost_cards[card])
    try:
        yield
    except RuntimeError as error:
        if QUEUE_FAILURE not in str(error):
            raise
        _lost_cards[card] = (
            f"An operation failed on {card}, and this process cannot use that card again. Start "
            "it anew. If the memory ran out, unset TASK_QUEUE_ENABLE, so that smaller passes can "
            f"be tried. torch_npu says: {error}"
        )
        raise DeviceLost(_lost_cards[card]) from error
