"""Bytes to text, for every file that a user writes."""

import io
from collections.abc import Iterable, Iterator

# After those of a byte-order mark. Latin-1 takes any bytes, as of a comment in GBK.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]


def decoded(pieces: Iterable[bytes]) -> Iterator[str]:
    """With Unix line ends. Each piece must be a text of its own, such as a whole file."""
    from bs4 import UnicodeDammit  # slow to import, and --help does not need it

    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    for piece in filter(None, pieces):
        yield line_ends.decode(UnicodeDammit(piece, user_encodings=_ENCODINGS).unicode_markup or "")
    yield line_ends.decode("", final=True)
