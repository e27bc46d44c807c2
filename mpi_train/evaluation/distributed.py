"""Sending a model from rank 0, the only rank that has its file."""

from collections.abc import Callable

from mpi_train.model.m3gnet import M3GNet
from mpi_train.model.stock_files import checkpoint_from_model, model_from_checkpoint
from mpi_train.parallel.group import Group


def broadcast_model(group: Group, make_on_root: Callable[[], M3GNet]) -> M3GNet:
    """Collective. Every rank gets a model of its own, on the CPU in float64."""
    content = group.broadcast_tensors(group.on_root(lambda: checkpoint_from_model(make_on_root())))
    return group.each(lambda: model_from_checkpoint(content, "rank 0's model"))
