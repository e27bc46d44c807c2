"""The warnings that a summary lists, and for how long each of them stays true."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from mpi_train.console import Scope

OF_THIS_JOB: Scope = "job"


class WarningList:
    def __init__(self) -> None:
        self.scopes: dict[str, Scope] = {}  # by text, oldest first
        self.scope: Scope = "job"  # of those that are logged now

    @contextlib.contextmanager
    def about(self, scope: Scope) -> Iterator[None]:
        """Gives the warnings that are logged within it that scope."""
        usual, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = usual

    @contextlib.contextmanager
    def checking_the_model(self) -> Iterator[None]:
        """What is logged within replaces what earlier checks found, unless it ends early."""
        earlier = self.for_summary()
        self.forget("model")
        try:
            with self.about("model"):
                yield
        except BaseException:
            self.take_over(earlier, "model")
            raise

    def add(self, text: str, scope: Scope) -> None:
        self.scopes.setdefault(text, scope)

    def take_over(self, summary: dict[str, Any], *scopes: Scope) -> None:
        """An earlier job's warnings of those scopes."""
        pairs = zip(summary.get("warnings", ()), summary.get("warning_scopes", ()), strict=False)
        earlier = {text: own for text, own in pairs if own in scopes}
        self.scopes = earlier | self.scopes | earlier  # in their old order, with their old scope

    def forget(self, scope: Scope) -> None:
        self.scopes = {text: own for text, own in self.scopes.items() if own != scope}

    def for_summary(self, derived: Iterable[str] = ()) -> dict[str, list[str]]:
        """`derived` are further ones, which the caller works out anew for each summary."""
        scopes: dict[str, Scope] = dict.fromkeys(derived, "job")
        scopes |= self.scopes
        texts = sorted(scopes, key=lambda text: get_args(Scope).index(scopes[text]))
        return {"warnings": texts, "warning_scopes": [scopes[text] for text in texts]}
