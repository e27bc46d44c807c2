"""Running a model over structures, on all ranks and within the memory."""
