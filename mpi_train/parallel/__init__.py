"""The ranks of a job, and all that crosses between them. Only this package uses mpi4py."""
