"""The choice of how a model is evaluated."""

import ctypes
import functools

import torch

from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.kernels.native.calls import Rounding
from mpi_train.kernels.native.compiler import NativeUnavailableError, load_library
from mpi_train.model.backends.autograd import PlainPredictor
from mpi_train.model.backends.check import check_library
from mpi_train.model.backends.native import NativePredictor, rounding_for
from mpi_train.model.backends.portable import PortablePredictor
from mpi_train.model.m3gnet import M3GNet
from mpi_train.tensors import Predictor


def make_predictor(
    model: M3GNet,
    device: Device,
    precision: Precision = FULL_PRECISION,
    fusion: bool | None = None,
) -> Predictor:
    """`model` is on `device` already. `fusion` is --enable_op_fusion; None is where it pays."""
    if fusion is False:
        return PlainPredictor(model, precision)
    if device.is_accelerator or model.scale.dtype != torch.float32:
        return PortablePredictor(model, precision)
    library = checked_library()
    if library is not None:
        rounding = rounding_for(precision)
        if rounding == Rounding.PAIRED_BF16 and not library.has_pair_instruction():
            rounding = Rounding.ROUNDED_BF16
        if rounding == Rounding.FP32 or _passes_check(library, rounding):
            return NativePredictor(model, library, rounding)
    return PlainPredictor(model, precision)


@functools.cache
def checked_library() -> ctypes.CDLL | None:
    """The compiled kernels, or None after one warning."""
    try:
        library = load_library()
    except NativeUnavailableError as error:
        _warn(error)
        return None
    return library if _passes_check(library, Rounding.FP32) else None


@functools.cache
def _passes_check(library: ctypes.CDLL, rounding: Rounding) -> bool:
    try:
        check_library(library, rounding)
    except NativeUnavailableError as error:
        _warn(error)
        return False
    return True


def _warn(error: NativeUnavailableError) -> None:
    logger.warning(f"The fused CPU kernels are off: {error}. The plain path is slower.")
