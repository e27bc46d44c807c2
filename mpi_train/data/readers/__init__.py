"""Files to frames. docs/data.md states every format, key, unit and sign."""

from mpi_train.data.readers.formats import read_frames
from mpi_train.data.readers.notes import Needs, ReadNotes
from mpi_train.data.readers.sources import files_of, find_sources

# Raise this whenever the same files and options would give other frames or notes.
READER_VERSION = 6

__all__ = ["READER_VERSION", "Needs", "ReadNotes", "files_of", "find_sources", "read_frames"]
