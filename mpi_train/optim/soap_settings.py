"""For startup/earlier_releases.py, until that has moved."""

from mpi_train.optim.soap import SoapSettings

__all__ = ["SoapSettings"]
