"""A predictor's results and gradients, to hold against the plain model's in float64."""

import copy
import importlib.util

import torch

from mpi_train.kernels.native.calls import Rounding
from mpi_train.kernels.native.compiler import NativeUnavailableError, load_library
from mpi_train.loss import Loss
from mpi_train.model.autograd import PlainPredictor
from mpi_train.model.m3gnet.backends import choice
from mpi_train.model.m3gnet.backends.native import NativePredictor
from mpi_train.optim.flat import FlatParameters
from tests.conftest import require
from tests.structures import batch_of

# Within the quadratic part of the Huber loss, every error has a cotangent of its own.
LOSS = Loss(huber_delta=100.0)


def library_or_skip(*flags):
    try:
        return load_library(flags)
    except NativeUnavailableError as error:
        return require(False, str(error))


def native(model, rounding=Rounding.FP32, flags=()):
    return NativePredictor(model, library_or_skip(*flags), rounding)


def results(predictor, frames, device=None):
    """The prediction, and each trained parameter's gradient."""
    model = predictor.model
    batch = batch_of(model, frames, device=device)
    FlatParameters(model)
    prediction = predictor(batch.graphs, train=True)
    LOSS(prediction, batch.targets)[0].backward()
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}
    return {name: values.detach() for name, values in prediction._asdict().items()} | gradients


def exact_results(model, frames, device=None):
    return results(PlainPredictor(copy.deepcopy(model).double()), frames, device)


def worst_error(found, expected):
    """The largest over all tensors, each relative to its own largest entry."""
    assert found.keys() == expected.keys()
    errors = [
        (found[name] - values).abs().max() / values.abs().max().clamp(min=1e-30)
        for name, values in expected.items()
    ]
    return float(torch.stack(errors).max())


def require_triton():
    require(importlib.util.find_spec("triton"), "triton is not installed")


def forget_checks():
    """So that the next choice of a backend checks and warns anew."""
    choice._fault.cache_clear()
    choice._warn_once.cache_clear()
