"""What the ranks tell each other during a step, in one message."""

from typing import Any, NamedTuple, TypeVar

import numpy as np

from mpi_train.parallel.group import Group

Status = TypeVar("Status", bound=tuple[Any, ...])
ByRank = Any  # one rank's number or array; after `share_status`, an array [ranks, ...]


class Requests(NamedTuple):
    """What a rank asks for after a step. If any rank does, all do it."""

    stop: bool = False
    save: bool = False

    @classmethod
    def of_any(cls, by_rank: ByRank) -> "Requests":
        return cls(*by_rank.any(axis=0).tolist())


def share_status(group: Group, own: Status) -> Status:
    """All ranks' `own`, a NamedTuple whose fields gain a first axis of ranks. Collective."""
    fields = [np.asarray(value, np.float64) for value in own]
    rows = group.stack(np.concatenate([field.ravel() for field in fields]))
    columns = np.split(rows, np.cumsum([field.size for field in fields[:-1]]), axis=1)
    return type(own)(
        *(part.reshape(-1, *field.shape) for part, field in zip(columns, fields, strict=True))
    )
