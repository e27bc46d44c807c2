"""Bytes to text, for every file that a user writes."""

import codecs
import io
from collections.abc import Iterable, Iterator

# Latin-1 takes any bytes, so that a comment in yet another encoding costs only itself.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]  # after those of a byte-order mark
_NOT_ASCII = bytes(range(128, 256))


def decoded(blocks: Iterable[bytes]) -> Iterator[str]:
    """Piece by piece, with Unix line ends."""
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    decoder = None
    for block in blocks:
        if decoder is None and not block.isascii():  # up to here, all the encodings agree
            decoder = codecs.getincrementaldecoder(_encoding_of(block))("replace")
        text = decoder.decode(block) if decoder else block.decode()
        yield line_ends.decode(text.replace("\ufeff", ""))
    yield line_ends.decode("", final=True)


def _encoding_of(block: bytes) -> str:
    from bs4 import UnicodeDammit

    whole_characters = block[: len(block) // 4 * 4].rstrip(_NOT_ASCII) or b" "
    return str(UnicodeDammit(whole_characters, user_encodings=_ENCODINGS).original_encoding)
