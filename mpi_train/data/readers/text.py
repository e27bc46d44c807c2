"""Bytes and lines from plain or compressed files, within the limits on size."""

import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import compress, count, islice
from pathlib import Path
from typing import Any, BinaryIO

from mpi_train.data import limits
from mpi_train.data.readers.notes import CUT_OFF, Fault, quoted
from mpi_train.files import decoded

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
_BLOCK = limits.MIB // 4
_NOT_ASCII = bytes(range(128, 256))
_START = 16_384  # bytes in which a program names itself


def plain_name(path: Path) -> str:
    """The file's name in lower case, without the suffix of its compression."""
    return (path.stem if path.suffix.lower() in COMPRESSED_SUFFIXES else path.name).lower()


def _decompressor(file: BinaryIO) -> tuple[Any, type[Exception]]:
    """A stream of the file's content, whatever its name says, and that stream's own error."""
    magic = file.read(6)
    file.seek(0)
    # Some Python builds lack bz2 or lzma, so each is imported only when a file needs it.
    if magic.startswith(b"\x1f\x8b"):
        import gzip

        return gzip.GzipFile(fileobj=file), zlib.error
    if magic.startswith(b"BZh"):
        import bz2

        return bz2.BZ2File(file), OSError
    if magic == b"\xfd7zXZ\x00":
        import lzma

        return lzma.LZMAFile(file), lzma.LZMAError
    return file, OSError


def read_blocks(path: Path, block_size: int = _BLOCK) -> Generator[bytes, None, None]:
    """The decompressed content, piece by piece."""
    with path.open("rb") as file:
        stream, stream_error = _decompressor(file)
        size = 0
        try:
            while block := stream.read1(block_size):
                size += len(block)
                if size > max(limits.FREE_EXPANSION, limits.MAX_EXPANSION * file.tell()):
                    raise Fault(
                        None,
                        f"the file expands more than the limit of {limits.MAX_EXPANSION} times."
                        " If it really is data, decompress it first.",
                    )
                yield block
        except (EOFError, OSError, MemoryError, stream_error) as error:
            message = f"the file is cut off or damaged ({error}). Copy it again."
            raise Fault(CUT_OFF, message) from None


def read_text(path: Path) -> Generator[str, None, None]:
    """Piece by piece, with Unix line ends."""
    with closing(read_blocks(path)) as blocks:
        for text in decoded(_between_characters(blocks)):
            for start in range(0, len(text), _BLOCK):
                # Files that were joined by `cat` keep their byte-order marks.
                yield text[start : start + _BLOCK].replace("\ufeff", "")


def _between_characters(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Pieces that end in an ASCII byte. Text with zero bytes, as in UTF-16, is not cut."""
    held = bytearray()
    for block in blocks:
        whole = b"" if b"\0" in block else block.rstrip(_NOT_ASCII)
        if whole:
            yield bytes(held) + whole
            held.clear()
        held += block[len(whole) :]
        if len(held) > limits.MAX_WIDE_TEXT:
            limit = limits.MAX_WIDE_TEXT // limits.MIB
            problem = f"the file is not text, or is UTF-16 beyond the limit of {limit} MiB."
            raise Fault(None, f"{problem} Save it as UTF-8.")
    yield bytes(held)


def check_expansion(path: Path, *, whole: bool) -> None:
    """Decompress ahead of the parser, which would take minutes to reach the limit."""
    with path.open("rb") as file:
        if _decompressor(file)[0] is file:
            return
    size = 0
    try:
        with closing(read_blocks(path)) as blocks:
            for block in blocks:
                size += len(block)
                if size > 2 * limits.FREE_EXPANSION and not whole:
                    return
    except Fault as fault:
        if fault.reason != CUT_OFF:  # the parser meets that later, and knows the frame
            raise


def first_text(path: Path) -> str:
    """The start of the file, to tell its format by."""
    start = b""
    with suppress(Fault), closing(read_blocks(path, _START)) as blocks:
        for block in islice(blocks, 4):
            start += block
            if len(start) >= _START:
                break
    return "".join(decoded([start[:_START]]))


def count_marks(path: Path, marks: Sequence[bytes]) -> list[int]:
    """How often each occurs, as far as the file can be read. Its reader explains any damage."""
    counts, tail = [0] * len(marks), b""
    with suppress(Fault, OSError):
        for block in read_blocks(path):
            text = tail + block
            for index, mark in enumerate(marks):
                counts[index] += text.count(mark) - tail.count(mark)
            tail = text[-max(map(len, marks)) :]
    return counts


class Lines:
    """A window on a file's stripped, non-blank lines, each with its line number."""

    def __init__(self, path: Path) -> None:
        self._texts: list[str] = []
        self._numbers: list[int] = []
        self._at = 0
        self._batches = self._read(path)
        self._fault: Fault | None = None
        self.unfinished_line = 0  # the number of the last line, if it has no line end

    def __enter__(self) -> "Lines":
        return self

    def __exit__(self, *error: object) -> None:
        self._batches.close()

    @property
    def ahead(self) -> str:
        """The next line, which is empty only where the file ends."""
        return self._texts[self._at] if self._at < len(self._texts) else "".join(self.peek(1)[0])

    def peek(self, wanted: int, spare: int = 0) -> tuple[list[str], list[int]]:
        """The next lines, fewer only where the file ends. `spare` more come if they can be read."""
        if self._at + wanted + spare > len(self._texts):
            self._fill(wanted + spare)
            if self._fault and len(self._texts) < wanted:
                fault, self._fault = self._fault, None
                self._at = len(self._texts)
                raise fault
        end = self._at + wanted + spare
        return self._texts[self._at : end], self._numbers[self._at : end]

    def advance(self, lines: int) -> None:
        self._at = min(self._at + lines, len(self._texts))

    def take(self, wanted: int, what: str) -> tuple[list[str], list[int]]:
        """The next lines, which must be there."""
        texts, numbers = self.peek(wanted)
        self.advance(wanted)
        if len(texts) < wanted:
            raise Fault(CUT_OFF, f"the file ends inside {what}. It is cut off: copy it again.")
        return texts, numbers

    def __iter__(self) -> Iterator[tuple[str, int]]:
        """Line by line. The loop's body may peek at and advance over the lines that follow."""
        while self._at < len(self._texts) or self.peek(1)[0]:
            self._at += 1
            yield self._texts[self._at - 1], self._numbers[self._at - 1]

    def _fill(self, wanted: int) -> None:
        del self._texts[: self._at], self._numbers[: self._at]
        self._at = 0
        length = sum(map(len, self._texts))
        try:
            for texts, numbers in self._batches:
                self._texts += texts
                self._numbers += numbers
                if len(self._texts) >= wanted:
                    return
                length += sum(map(len, texts))
                if length > limits.MAX_FRAME_LENGTH:
                    limit = limits.MAX_FRAME_LENGTH // limits.MIB
                    message = f"the frame is longer than the limit of {limit} MiB."
                    raise Fault(None, f"{message} Check its atom count, or drop unused columns.")
        except Fault as fault:
            self._fault = fault  # kept until the lines before it have been used

    def _read(self, path: Path) -> Generator[tuple[list[str], list[int]], None, None]:
        rest, number = "", 1
        with closing(read_text(path)) as pieces:
            for text in pieces:
                lines = (rest + text).split("\n")
                if len(lines[0]) > limits.MAX_LINE_LENGTH:  # the others are shorter than a block
                    raise Fault(
                        None,
                        f"the line {quoted(lines[0][:40])}... is longer than the limit of"
                        f" {limits.MAX_LINE_LENGTH // limits.MIB} MiB. Check that the file is"
                        " text and has kept its line ends.",
                        number,
                    )
                rest = lines.pop()
                lines = list(map(str.strip, lines))
                yield list(filter(None, lines)), list(compress(count(number), lines))
                number += len(lines)
        if last := rest.rstrip("\x1a").strip():  # DOS ends a file with control-Z
            self.unfinished_line = number if rest.endswith(last) else 0
            yield [last], [number]
