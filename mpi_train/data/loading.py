"""From paths on rank 0's host to the same memory-mapped data set on every rank."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpi_train.config.option import fields_of
from mpi_train.config.reading import ReadOptions
from mpi_train.console import logger
from mpi_train.data.dataset import COLUMNS, Dataset
from mpi_train.data.distributed_read import GraphBuilder, Unlabelled, work_in_rounds
from mpi_train.data.readers import (
    READER_VERSION,
    Needs,
    ReadNotes,
    files_of,
    find_sources,
    read_frames,
)
from mpi_train.data.readers.sources import main_files
from mpi_train.data.store import (
    READ_BYTES,
    STORE_FORMAT,
    STORE_PREFIX,
    Manifest,
    StoreWriter,
    cache_folder,
    checked_manifest,
    open_store,
)
from mpi_train.errors import InputError
from mpi_train.parallel.world import World


class LoadedData(NamedTuple):
    dataset: Dataset
    notes: ReadNotes
    digest: str  # of the files' content, wherever they lie
    checksums: dict[str, str]  # each of those files' SHA-256, by path


class _Survey(NamedTuple):
    """The files as they were before any was parsed."""

    sources: list[Path]
    passed_over: ReadNotes
    versions: dict[Path, tuple[int, int]]  # of each file: its inode, and when that last changed
    # Of the files by which runs know their data, and of the others that the readers consult.
    digests: tuple[str, str]
    checksums: dict[str, str]


@dataclasses.dataclass(frozen=True)
class DataLoader:
    """Reads a set on rank 0, and gives every host its store. All methods are collective."""

    world: World
    options: ReadOptions
    graphs: GraphBuilder
    cache_path: str | None = None
    between_rounds: Callable[[], None] = lambda: None  # may raise, on all ranks, to stop the read
    needs: Needs = Needs()  # noqa: RUF009

    def load(
        self, patterns: Sequence[str], require_keys: bool = True, unread: Collection[int] = ()
    ) -> LoadedData:
        """With `require_keys`, a key that a flag names must be in some frame.

        `unread` are the places, among the sources that are found, of those to pass over.
        """
        world = self.world
        survey = world.from_root(lambda: _survey(patterns, unread))
        passed_over, digests = survey.passed_over, survey.digests
        name = STORE_PREFIX + self._key(survey.sources, [digests, require_keys, self.needs])
        is_leader = world.host.is_root
        folder = world.each(lambda: cache_folder(self.cache_path) if is_leader else Path())
        store = world.host.broadcast(folder) / name
        own = world.each(lambda: checked_manifest(store) if is_leader else None)

        manifest = world.broadcast(own) or self._build(store, survey, require_keys)
        # Checked again, because a host that shares rank 0's disk has the new store too.
        if is_leader and not world.is_root and own != manifest:
            own = checked_manifest(store, expected=manifest)
        self._ship(store, manifest, is_missing=is_leader and not world.is_root and own is None)
        dataset = world.each(lambda: open_store(store, manifest))

        notes = ReadNotes(**manifest["notes"])
        notes.left_out |= passed_over.left_out
        notes.warnings += passed_over.warnings
        notes.remarks += passed_over.remarks
        notes.doubts |= passed_over.doubts
        return LoadedData(dataset, notes, digests[0], survey.checksums)

    def _key(self, sources: list[Path], reading: list[object]) -> str:
        options = {name: getattr(self.options, name) for name in fields_of(ReadOptions)}
        settings = [STORE_FORMAT, READER_VERSION, options, dataclasses.asdict(self.graphs)]
        described = json.dumps([settings, reading, [str(source) for source in sources]])
        return hashlib.sha256(described.encode()).hexdigest()[:32]

    def _build(self, store: Path, survey: _Survey, require_keys: bool) -> Manifest:
        world, sources, notes, texts = self.world, survey.sources, ReadNotes(), dict[str, int]()
        stream = read_frames(
            sources, self.options, notes, require_keys=require_keys, needs=self.needs
        )
        writer = world.on_root(lambda: StoreWriter(store))

        def finish() -> Manifest:
            assert writer is not None
            _require_unchanged(survey)
            return writer.finish({"texts": list(texts), "notes": dataclasses.asdict(notes)})

        try:
            rounds = work_in_rounds(world, stream, self.graphs, f"Reading {sources[0]}")
            for number, parts in enumerate(rounds):
                world.each(
                    partial(_append, writer, parts, texts, notes) if writer else lambda: None
                )
                if number > 0:  # a short read is finished first
                    self.between_rounds()
            return world.from_root(finish)
        except Unlabelled as error:
            # What the readers passed over may be the very label that is missed.
            hints = [*map(" ".join, notes.doubts.values()), *notes.warnings]
            hints = world.broadcast(hints[:3])
            raise InputError("\n  ".join([str(error), *hints])) from None
        finally:
            if writer is not None:
                writer.close()

    def _ship(self, store: Path, manifest: Manifest, is_missing: bool) -> None:
        """From rank 0 to one rank of each host that lacks the store."""
        world = self.world
        if not world.any(is_missing):
            return
        megabytes = sum(length for length, _ in manifest["columns"].values()) / 1e6
        logger.info(f"Sending {megabytes:.3g} MB of parsed data to the other hosts")
        takes_part = is_missing or world.is_root
        receivers = world.split(takes_part)
        writer = world.each(lambda: StoreWriter(store) if is_missing else None)

        def pass_on(name: str, start: int, count: int) -> None:
            piece = receivers.on_root(
                lambda: np.fromfile(store / name, np.uint8, count, offset=start)
            )
            piece = np.empty(count, np.uint8) if piece is None else piece
            receivers.broadcast_array(piece)
            receivers.each(lambda: writer.append(name, piece) if writer else None)

        def transfer() -> None:
            for name, (length, _) in manifest["columns"].items():
                for start in range(0, length, READ_BYTES):
                    pass_on(name, start, min(READ_BYTES, length - start))
            if writer is not None:
                writer.finish(manifest)

        try:
            world.each(transfer if takes_part else lambda: None)
        finally:
            if writer is not None:
                writer.close()


def _survey(patterns: Sequence[str], unread: Collection[int]) -> _Survey:
    notes = ReadNotes()
    found = find_sources(patterns, notes)
    sources = [source for place, source in enumerate(found) if place not in unread]
    if rest := [str(source) for place, source in enumerate(found) if place in unread]:
        more = f" and {len(rest) - 1} more" if len(rest) > 1 else ""
        notes.warnings.append(f"Passed over {rest[0]}{more}, which only a new run would read.")
    checksums: dict[str, str] = {}
    return _Survey(sources, notes, *_versions_and_digests(sources, checksums), checksums)


def content_digest(paths: Iterable[Path], checksums: dict[str, str] | None = None) -> str:
    """Of all files together. `checksums` gains each one's own."""
    digest = hashlib.sha256()
    for path in paths:
        own = hashlib.sha256()
        with path.open("rb") as stream:
            while piece := stream.read(READ_BYTES):
                digest.update(piece)
                own.update(b"" if checksums is None else piece)
            digest.update(b"%d" % stream.tell())
        if checksums is not None:
            checksums[str(path)] = own.hexdigest()
    return digest.hexdigest()


def _versions_and_digests(
    sources: list[Path], checksums: dict[str, str] | None = None
) -> tuple[dict[Path, tuple[int, int]], tuple[str, str]]:
    main = [path for source in sources for path in dict.fromkeys(main_files(source))]
    try:
        states = {path: path.stat() for source in sources for path in files_of(source)}
        versions = {path: (own.st_ino, own.st_ctime_ns) for path, own in states.items()}
        others = content_digest(sorted(states.keys() - main))
        return versions, (content_digest(main, checksums), others)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or sources[0]}: {error.strerror}.") from None


def _require_unchanged(survey: _Survey) -> None:
    """A store is named after the digests, so it must not hold other content.

    The versions show a file that was changed and put back, and the digests a change within one tick
    of a coarse clock.
    """
    versions, digests = _versions_and_digests(survey.sources)
    changed = sorted(path for path, _ in versions.items() ^ survey.versions.items())
    if changed or digests != survey.digests:
        raise InputError(
            f"{changed[0] if changed else 'The data'} changed while it was being read. Repeat the "
            "command when nothing writes to it any more, or give a copy."
        )


def _append(
    writer: StoreWriter,
    parts: list[tuple[Dataset, list[str | None]]],
    texts: dict[str, int],
    notes: ReadNotes,
) -> None:
    for part, refusals in parts:
        renumbered = np.array([texts.setdefault(text, len(texts)) for text in part.texts], np.int64)
        part.place[:, 0] = renumbered[part.place[:, 0]]
        for column in (part.config_type, part.remarks):
            column[:] = renumbered[column]
        for name in COLUMNS:
            writer.append(name, getattr(part, name))
        notes.left_out |= dict.fromkeys(filter(None, refusals), 1)
