"""MPI libraries that are built otherwise than the one at hand, by stand-ins."""

import threading
from unittest import mock

import pytest
from mpi4py import MPI

from mpi_train.errors import InputError
from mpi_train.parallel import exchange, group, wake_up, watchdog
from mpi_train.parallel.world import World


def test_the_watchdogs_thread_stays_out_of_an_mpi_without_threads(monkeypatch):
    monkeypatch.setattr(MPI, "Query_thread", lambda: MPI.THREAD_FUNNELED)
    world, comm, beats = World(MPI.COMM_SELF), mock.Mock(), threading.Semaphore(0)
    comm.Iprobe.return_value = False
    monkeypatch.setattr(world, "split", lambda: mock.Mock(comm=comm))
    monkeypatch.setattr(watchdog, "position_of", lambda _: beats.release())
    with watchdog.Watchdog(world).watching(timeout=0.1):
        assert beats.acquire(timeout=60)
    assert not comm.mock_calls


def test_an_unknown_error_is_no_lost_rank_without_ulfm(monkeypatch):
    monkeypatch.setattr(MPI, "ERR_PROC_FAILED", MPI.ERR_UNKNOWN)
    with pytest.raises(MPI.Exception), group.Group(MPI.COMM_SELF).communicating():
        raise MPI.Exception(MPI.ERR_UNKNOWN)


def test_device_memory_is_used_on_request_and_where_it_is_turned_on(monkeypatch):
    card, world = mock.Mock(is_accelerator=True, kind="cuda"), World(MPI.COMM_SELF)
    monkeypatch.setattr(exchange, "is_cuda_aware", lambda: True)
    monkeypatch.setattr(exchange, "library_name", lambda: "Open MPI 4.1.6")
    with pytest.raises(InputError, match="opal_cuda_support"):
        exchange.uses_device_buffers(world, card, "device", None)
    monkeypatch.setenv("OMPI_MCA_opal_cuda_support", "true")
    assert exchange.uses_device_buffers(world, card, "device", None)
    assert not exchange.uses_device_buffers(world, card, "auto", None)
    monkeypatch.setenv("MPI_TRAIN_DEVICE_BUFFERS", "1")
    assert exchange.uses_device_buffers(world, card, "auto", None)
    assert not exchange.uses_device_buffers(world, card, "auto", "--exchange_dtype int8")


def test_any_error_of_a_non_blocking_barrier_is_a_lost_rank_under_ulfm(monkeypatch):
    waiting = wake_up.WakeUp(World(MPI.COMM_SELF), listeners=[0])
    waiting._group.comm = mock.Mock()
    waiting._group.comm.Ibarrier().Test.side_effect = MPI.Exception(MPI.ERR_OTHER)
    with pytest.raises(MPI.Exception):
        waiting.meet(lambda: False)
    monkeypatch.setenv("OMPI_MCA_mpi_ft_enable", "1")
    with pytest.raises(group.RanksLost):
        waiting.meet(lambda: False)
