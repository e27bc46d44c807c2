"""Train MatterSim's M3GNet interatomic potential on several machines with MPI."""

__version__ = "0.1.0"
