"""Choosing a rank's device and precision."""

import os
from collections.abc import Sequence

import torch

from mpi_train.config.option import setting
from mpi_train.console import logger
from mpi_train.devices.accelerators import ACCELERATORS, Accelerator
from mpi_train.devices.device import Device
from mpi_train.devices.precision import AMP_DTYPES, FULL_PRECISION, Precision
from mpi_train.devices.torch_settings import require_supported_torch, use_ieee_products
from mpi_train.errors import InputError


def open_device(
    kind: str = "auto", local_rank: int = 0, dtype: str = "float32", card: int | None = None
) -> Device:
    """Takes `card` if one is named. Otherwise the ranks of a host take its cards in turn."""
    require_supported_torch()
    device = _open(kind, local_rank, card)
    if card and not device.is_accelerator:
        raise InputError(f"There is no {kind}:{card}: only a card has a number.")
    if dtype == "float64" and not device.has_float64:
        choices = f"{setting('dtype', 'float32')} or {setting('device', 'cpu')}"
        raise InputError(f"The {device.kind} has no float64. Use {choices}.")
    use_ieee_products()
    return device


def _open(kind: str, local_rank: int, card: int | None) -> Device:
    if kind == "cpu":
        return Device()
    for candidate in ACCELERATORS.values() if kind == "auto" else [ACCELERATORS[kind]]:
        try:
            return _open_card(candidate, local_rank, card)
        except InputError:
            raise
        except Exception as error:  # plugins raise every kind, a bare Exception too
            problem = f"{str(error).rstrip('.')}. {candidate.advice}"
        is_wanted = kind != "auto" or candidate.is_in_host()
        if kind != "auto" or (is_wanted and candidate.is_installed() and candidate.kind != "cuda"):
            on_cpu = setting("device", "cpu")
            raise InputError(f"Cannot use the {candidate.kind}: {problem} Or use {on_cpu}.")
        if is_wanted:
            logger.warning(f"This host's {candidate.kind} card is left unused: {problem}")
    return Device()


def _open_card(candidate: type[Accelerator], local_rank: int, card: int | None) -> Accelerator:
    runtime = candidate.load_runtime()
    if not runtime.is_available():
        raise LookupError(f"torch {torch.__version__} sees no card")
    count = runtime.device_count()
    if card is None:
        return candidate(local_rank % count)
    if card >= count:
        raise InputError(
            f"There is no {candidate.kind}:{card}. The last visible card is "
            f"{candidate.kind}:{count - 1}."
        )
    return candidate.named(card)


def allowed_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def cores_to_itself(cores_of_local_ranks: Sequence[frozenset[int]]) -> int:
    """This rank's part of the cores that it may share with others on its host."""
    own = allowed_cores()
    return max(1, len(own) // sum(1 for cores in cores_of_local_ranks if cores & own))


def divide_cores(cores_of_local_ranks: Sequence[frozenset[int]]) -> None:
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(cores_to_itself(cores_of_local_ranks))


def choose_precision(
    device: Device, use_amp: bool | None, amp_dtype: str | None, warns: bool = True
) -> Precision:
    """The precision of training steps. None asks for whatever is fastest on this device."""
    amp_dtype = amp_dtype or _default_amp_dtype(device)
    dtype = AMP_DTYPES[amp_dtype]
    is_native = device.multiplies_natively(dtype)
    hides_overflow = dtype == torch.float16 and device.saturates()
    if use_amp is None:
        use_amp = is_native and not hides_overflow
    if not use_amp:
        return FULL_PRECISION
    if hides_overflow:
        raise InputError(
            f"This {device.kind} turns overflows into large numbers, which loss scaling cannot "
            "see. Use --amp_dtype bf16 or --no-use_amp."
        )
    if warns and not is_native:
        logger.warning(
            f"This {device.kind} has no {amp_dtype} instructions. --use_amp rounds values to "
            "16 bits and multiplies in fp32, which gains no speed."
        )
    return Precision(dtype, emulated=not is_native)


def _default_amp_dtype(device: Device) -> str:
    """Cards round energies too, so they need fp16's three more bits. The CPU's kernels do not."""
    if not device.is_accelerator:
        return "bf16"
    return "bf16" if device.saturates() and device.multiplies_natively(torch.bfloat16) else "fp16"
