"""Errors of a card: those that only fail a trial, and those after which it must not be used."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mpi_train.errors import RunError

if TYPE_CHECKING:  # the import would load torch
    from mpi_train.devices.device import Device

# torch_npu raises this once, when an operation fails in its queue. From then on it drops every
# operation without an error, and copies to the host return whatever the memory held.
QUEUE_FAILURE = "The Inner error is reported as above"

_lost_cards: dict[str, str] = {}  # the message for each, for the life of the process


class DeviceLost(RunError):
    """No later result of this card can be trusted."""


class TrialFailed(Exception):
    """The work that was tried cannot run, but the card is sound. The message is one line."""


@contextlib.contextmanager
def trying(device: "Device") -> Iterator[None]:
    """Surrounds work that may fail in any way, as in a compiler or for a missing operator."""
    try:
        with using(device):
            yield
    except DeviceLost:
        raise
    except Exception as error:
        raise TrialFailed(first_line_of(error)) from error


@contextlib.contextmanager
def using(device: "Device") -> Iterator[None]:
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


def first_line_of(error: Exception) -> str:
    """The error's type and reason. Triton's begin with rules and quoted source."""
    lines = str(getattr(error, "error_message", None) or error).splitlines()
    telling = [line for line in lines if "error:" in line] or [
        line for line in lines if any(map(str.isalpha, line))
    ]
    return f"{type(error).__name__}: {telling[0].strip() if telling else ''}".rstrip(".: ")
