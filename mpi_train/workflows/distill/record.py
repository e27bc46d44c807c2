"""A distillation's own files in the run folder: its plan, its progress and the labelled frames."""

import dataclasses
import os
from collections import Counter

from mpi_train.config.distill import DistillConfig
from mpi_train.config.given import is_given
from mpi_train.errors import InputError
from mpi_train.files import explaining_write_errors, write_json
from mpi_train.run_folder.folder import MODEL_FILES, MODEL_LABELLED, RunFolder
from mpi_train.workflows.distill.given_data import GivenData
from mpi_train.workflows.distill.teacher import ThermalMotion

FORMAT = 2
DISTILLATION = "distillation.json"
UNFINISHED = f".{MODEL_LABELLED}.unfinished"
OWN_FILES = (DISTILLATION, MODEL_LABELLED, UNFINISHED)


@dataclasses.dataclass
class Record:
    """What distillation.json holds."""

    teacher: str  # as the frames are stamped
    teacher_digests: list[str]
    data_digest: str
    structures: int  # that are asked for
    seed: int
    temperature: float  # K
    amplitudes: dict[str, float]  # Å
    overwrote: bool = False  # an earlier run, which a mirror may still have
    batches: int = 0  # that are on the disk
    length: int = 0  # of those, in bytes
    kinds: dict[str, int] = dataclasses.field(default_factory=dict)  # their frames, by config_type
    held_out: list[int] = dataclasses.field(default_factory=list)  # places in the given structures
    format: int = FORMAT  # when the run began

    @property
    def motion(self) -> ThermalMotion:
        return ThermalMotion(self.temperature, self.amplitudes)

    def write(self, folder: RunFolder) -> None:
        folder.require_in_place()
        write_json(folder.path / DISTILLATION, dataclasses.asdict(self))

    def append(self, folder: RunFolder, text: bytes, kinds: list[str]) -> None:
        """Adds one batch. The frames reach the disk before the record counts them."""
        folder.require_in_place()
        path = folder.path / UNFINISHED
        with explaining_write_errors(path), path.open("ab") as stream:
            stream.truncate(self.length)  # a killed job may have written more
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        self.batches, self.length = self.batches + 1, self.length + len(text)
        self.kinds = dict(Counter(self.kinds) + Counter(kinds))
        self.write(folder)

    def rewind_if_frames_are_lost(self, folder: RunFolder) -> None:
        path = folder.path / UNFINISHED
        if (path.stat().st_size if path.exists() else 0) < self.length:
            self.batches, self.length, self.kinds = 0, 0, {}

    def require_unchanged(
        self, config: DistillConfig, teacher_digests: list[str], data: GivenData
    ) -> None:
        changes = [
            f"--{name} was {getattr(self, name)} and is now {getattr(config, name)}"
            for name in ("structures", "temperature", "seed")
            if is_given(config, name) and getattr(config, name) != getattr(self, name)
        ]
        if teacher_digests != self.teacher_digests:
            changes.append(f"--load_model_path is not its teacher, {self.teacher}")
        if data.digest != self.data_digest and not data.is_read_otherwise:
            changes.append("the structures of --train_data_path have changed")
        if changes:
            raise InputError(
                f"The distillation in {config.save_path} cannot be continued: "
                f"{'; '.join(changes)}. Undo the change, or start a new run in another "
                "--save_path, or here with --overwrite."
            )


def read_record(folder: RunFolder) -> Record | None:
    """The stored record, or None for a folder that is free for a new distillation."""
    if stored := folder.read_json(DISTILLATION):
        if stored.get("format") == 1:
            stored.setdefault("held_out", [])
        if stored.get("format") in (1, FORMAT) and stored.keys() == Record.__annotations__.keys():
            return Record(**stored)
        raise InputError(
            f"{folder.path / DISTILLATION} has been edited, or is from a later version of "
            "mpi_train. Upgrade, or start afresh with --overwrite."
        )
    if found := folder.holding((*MODEL_FILES, "checkpoint*.pt", *OWN_FILES)):
        raise InputError(
            f"{folder.path} holds {', '.join(path.name for path in found[:4])}, but no "
            "distillation to continue. Give the student a folder of its own, as in "
            "--save_path student."
        )
    return None
