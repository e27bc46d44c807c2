"""Keeping report.html and NEP's prediction files in step with the best model, at little cost."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.data.shards import cost_of
from mpi_train.errors import RunError, StoppedEarly
from mpi_train.files import write_whole
from mpi_train.inference.evaluator import Predicted
from mpi_train.report.error_statistics import predict_set
from mpi_train.report.holes import Predict, check_holes, hole_warning
from mpi_train.report.page import lines_that_load, write_report
from mpi_train.run_folder.folder import FINDINGS, REPORT, RunFolder
from mpi_train.run_folder.time_budget import TimeBudget
from mpi_train.tables import Row, error_table, errors_by_set
from mpi_train.training.setup import Setup
from mpi_train.training.trainee import Best, InPlace

LARGEST_PART = 0.005  # of the time, for the page and for each set
PREDICTION_OVER_TRAINING = 1 / 3  # in time, for the same frames
LONGEST_DELAY_OF_A_STOP = 5.0  # seconds for each set; a scheduler does not wait long


class ReportRefresh:
    """No failure of the report ends a run. All methods are collective, but for `show_the_end`."""

    def __init__(self, setup: Setup, folder: RunFolder) -> None:
        self.world, self.stop, splits = setup.session.world, setup.session.stop, setup.splits
        self.evaluator, self.timer, self.folder = setup.evaluator, setup.timer, folder
        sets = {"valid": splits.valid, "train": splits.train}
        self._sets = {name: subset for name, subset in sets.items() if subset is not None}
        self._test = splits.test
        self._budgets = {name: TimeBudget(LARGEST_PART) for name in (*self._sets, REPORT)}
        self._predicted: dict[str, str] = {}  # the model's name, by set, in this job
        self._findings: dict[str, Any] = {}
        self._has_warned = False

    def open(self) -> None:
        """After `RunWriter.open`, so also after the ranks have changed."""
        self._predicted.clear()
        if self.world.is_root:
            self._findings = {"sets": {}} | self.folder.read_json(FINDINGS)
            # These are of the model that an earlier job ended with.
            self._findings["sets"].pop("test", None)
            self._findings.pop("holes", None)
            self._findings.pop("before", None)
            self._draw()

    def after_epoch(self, best: Best) -> None:
        def is_due(name: str) -> bool:
            is_first_look = not self._findings["sets"] and name == next(iter(self._sets))
            is_last_look = name == "valid" and best.progress.held_out_until > 0
            return is_first_look or is_last_look or self._budgets[name].is_affordable

        has_news = self._refresh(best, is_due, self.stop.raise_if_signalled)
        if self.world.is_root and (has_news or self._budgets[REPORT].is_affordable):
            self._draw()

    def before_stopping(self, best: Best) -> None:
        self._refresh(best, lambda name: self._budgets[name].seconds <= LONGEST_DELAY_OF_A_STOP)

    def examine(self, best: Best, start: InPlace | None) -> None:
        """At the end of the run: all sets' errors, before and after, and the check for holes."""
        world, evaluator, between = self.world, self.evaluator, self.stop.raise_if_signalled

        def predicting_with(in_place: InPlace) -> Predict:
            def predict(frames: Subset) -> Predicted:
                with in_place():
                    return evaluator.predict_together(world, frames)

            return predict

        self._refresh(best, lambda name: True, between)
        try:
            if self._test is not None:
                self._predict("test", self._test, best, between)
            if start is not None:
                self._predict_before(start)
            cutoff = evaluator.model.shape.cutoff
            models = predicting_with(best.in_place), start and predicting_with(start)
            holes = check_holes(world, self._sets["train"], cutoff, *models)
        except StoppedEarly:
            raise
        except RunError as error:
            return self._warn(error)
        if holes is not None:
            self._findings["holes"] = holes
        if warning := hole_warning(holes):
            logger.warning(warning)

    def findings_on(self, best: Best) -> tuple[dict[str, Row], dict[str, Row], Row | None]:
        """On rank 0: its statistics by set, the start's, and its holes.

        Validation frames that it was trained on have the statistics of an earlier epoch.
        """
        sets = {
            name: own
            for name, own in self._findings["sets"].items()
            if own["model"] == best.name or (name == "valid" and best.progress.held_out_until)
        }
        return sets, self._findings.get("before", {}), self._findings.get("holes")

    def finish(self, best: Best, outcome: dict[str, Any]) -> None:
        """Logs the best model's errors. `outcome` has the summary's last entries."""
        if self.world.is_root:
            errors = {
                name: self._findings["sets"][name]["errors"]
                for name in reversed(self._sets)
                if self._predicted.get(name) == best.name
            }
            start = {name: own["errors"] for name, own in self.findings_on(best)[1].items()}
            start |= errors_by_set(outcome.get("start") or {})
            table = error_table(errors | {"test": outcome.get("test", {})}, start)
            loading = "\n  ".join(lines_that_load(self.folder))
            report = f"Curves and parity plots are in {self.folder.path / REPORT}."
            if self._has_warned:
                report = "The report is missing or out of date: repeat the command to write it."
            logger.info(
                f"Finished. {report} The best model is that of {best.name}:\n{table}\n"
                f"To use it in ASE:\n  {loading}"
            )

    def show_the_end(self) -> None:
        """Once the summary has the last status. It needs no other rank, since they may be gone."""
        if self._findings and self.folder.path.is_dir():
            self._draw()

    def _refresh(
        self,
        best: Best,
        is_due: Callable[[str], bool],
        between_rounds: Callable[[], None] = lambda: None,
    ) -> bool:
        world, timer = self.world, self.timer
        ranks = world.gather({"name": world.name_of(world.rank), "seconds": timer.seconds})
        if world.is_root:
            self._findings["best_epoch"] = best.row.get("epoch")
            if timer.steps:
                self._findings["ranks"] = ranks
        due = world.from_root(lambda: list(filter(is_due, self._outdated(best))))
        for name in due:
            self._predicted.setdefault(name, "")
            try:
                with self._budgets[name].spending():
                    self._predict(name, self._sets[name], best, between_rounds)
                self._predicted[name] = best.name
            except StoppedEarly:
                raise
            except RunError as error:
                self._warn(error)
        return bool(due)

    def _predict(self, name: str, frames: Subset, best: Best, between: Callable[[], None]) -> None:
        with best.in_place():
            found = predict_set(self.world, self.evaluator, name, frames, self.folder, between)
        if found is not None:
            self._findings["sets"][name] = found | {"model": best.name}

    def _predict_before(self, start: InPlace) -> None:
        for name, frames in (self._sets | {"test": self._test}).items():
            if frames is not None:
                with start():
                    parts = self.evaluator, name, frames, None, self.stop.raise_if_signalled
                    found = predict_set(self.world, *parts)
                if found is not None:
                    kept = {key: found[key] for key in found if key not in ("parity", "worst")}
                    self._findings.setdefault("before", {})[name] = kept

    def _outdated(self, best: Best) -> Iterator[str]:
        for name, subset in self._sets.items() if best.row else ():
            if name not in self._predicted:
                self._budgets[name].seconds = self._guess_seconds(subset, best)
            is_trained_on = name == "valid" and 0 < best.progress.held_out_until < best.row["epoch"]
            if self._predicted.get(name) != best.name and not is_trained_on:
                yield name

    def _guess_seconds(self, subset: Subset, best: Best) -> float:
        share = cost_of(*subset).sum() / cost_of(*self._sets["train"]).sum()
        return float(PREDICTION_OVER_TRAINING * share * best.progress.history[-1]["train_seconds"])

    def _draw(self) -> None:
        try:
            with self._budgets[REPORT].spending():
                write_whole(self.folder.path / FINDINGS, json.dumps(self._findings).encode())
                write_report(self.folder, self._findings)
        except Exception as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if self.world.is_root and not self._has_warned and self.folder.path.is_dir():
            logger.warning(f"The report or NEP's files are not up to date. {error}", scope="job")
        self._has_warned = True
