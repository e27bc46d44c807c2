"""Whether a run has worked, in plain words: its gain, its problems, and one thing to try next."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from mpi_train.config.resolved import Settings
from mpi_train.data.summary import symbols
from mpi_train.model.record import DRIFT_LIMIT, TrainingRecord
from mpi_train.optim.schedule import epochs_before_decay
from mpi_train.report.figures import SET_NAMES
from mpi_train.startup.drift import SAFE_DRIFT
from mpi_train.step.progress import Progress
from mpi_train.tables import Row
from mpi_train.training.length import still_pays

UNITS = {"f": ("force", "meV/Å"), "e": ("energy", "meV/atom")}
# eV/Å and eV/atom. A group below these is fitted, however much better the others are.
SMALL_ERRORS = {"f": 0.05, "e": 0.005}
STANDING_OUT = 3.0  # a group's error over that of the other frames
CLEAR_FACTOR = 2.0  # between two errors, beyond what the choice of frames explains
SMALL_GAIN = 0.1  # of the start's error
MOST_NAMED = 3  # groups of one kind
GROUPINGS = {"by_config_type": "config_type", "by_file": "file", "by_element": "element"}
FOLLOWING_FROM_THE_RATE = ("no_gain", "worse_label", "unfitted_group")
NEW_RUN = "Start a new run, with --overwrite or another --save_path,"


class Problem(NamedTuple):
    name: str  # for scripts
    finding: str
    remedy: str


@dataclass(frozen=True)
class Evidence:
    """Of the best model. Statistics are results of `predict_set`, by set."""

    settings: Settings
    progress: Progress
    record: TrainingRecord
    after: dict[str, Row]
    before: dict[str, Row]  # the start's; empty for new weights
    holes: Row | None
    drift: float | None  # eV/Å, in this run
    is_drawn: bool = False  # whether the validation frames are of the training files

    @property
    def judged_set(self) -> str:
        """The one that says most about new structures."""
        return next((name for name in ("test", "valid") if name in self.after), "train")

    def errors(self, name: str, of_start: bool = False) -> dict[str, float]:
        """The MAEs of the trained labels, by letter."""
        errors = (self.before if of_start else self.after).get(name, {}).get("errors", {})
        ratios = dict(zip("efs", self.settings.loss_ratios, strict=True))
        return {
            own: errors[f"mae_{own}"] for own in UNITS if f"mae_{own}" in errors and ratios[own]
        }

    def gains(self, name: str) -> list[float]:
        """For each label, the part of the start's error that is gone."""
        before = self.errors(name, of_start=True)
        return [1 - own / before[key] for key, own in self.errors(name).items() if before.get(key)]


def verdict_on(evidence: Evidence) -> dict[str, Any]:
    """For summary.json. The problems are in the order in which to mend them."""
    checks = (
        _rate,
        _no_gain,
        _missing_groups,
        _unfitted_groups,
        _too_little_data,
        _forgetting,
        _holes,
    )
    problems = [problem for check in checks for problem in check(evidence)]
    if problems and problems[0].name.startswith("rate"):  # the model's other faults follow from it
        problems = [own for own in problems if own.name not in FOLLOWING_FROM_THE_RATE]
    findings = [*_gain(evidence), *(own.finding for own in problems)]
    findings += _all_clear(evidence, {own.name for own in problems})
    remedy = problems[0].remedy if problems else _without_problems(evidence)
    return _as_plain_values(problems, findings, remedy)


def verdict_on_divergence(settings: Settings) -> dict[str, Any]:
    finding = f"The training has diverged. The likely cause is the learning rate, {settings.lr:g}."
    problem = Problem("rate_too_high", finding, _other_rate(settings, 1 / 3))
    return _as_plain_values([problem], [finding], problem.remedy)


def in_lines(verdict: dict[str, Any]) -> str:
    """For the log."""
    lines = [*verdict["findings"], f"Try next: {verdict['next']}"]
    return f"Verdict: {verdict['headline']}\n" + textwrap.indent("\n".join(lines), "  ")


def _as_plain_values(problems: list[Problem], findings: list[str], remedy: str) -> dict[str, Any]:
    names = list(dict.fromkeys(own.name for own in problems))
    headline = "The training has worked."
    if {"rate_too_high", "rate_too_low", "no_gain"} & set(names):
        headline = "The training has not worked."
    elif names:
        headline = "The training has worked, but the model has limits."
    return {"headline": headline, "problems": names, "findings": findings, "next": remedy}


def _gain(evidence: Evidence) -> Iterator[str]:
    name = evidence.judged_set
    before, parts = evidence.errors(name, of_start=True), []
    for letter, error in evidence.errors(name).items():
        (label, unit), start = UNITS[letter], before.get(letter)
        if start:
            verb = "fell" if error < start else "rose" if error > start else "went"
            change = f"{verb} from {_milli(start)} to {_milli(error)} {unit}"
            parts.append(f"the {label} error {change} ({error / start - 1:+.0%})")
        else:
            parts.append(f"the {label} error is {_milli(error)} {unit}")
    if parts:
        frames = _counted(evidence.after[name]["frames"], f"{SET_NAMES[name]} frame")
        yield f"On {frames}, {', and '.join(parts)}. These are mean absolute errors."
    if name == "train":
        yield "Errors on training frames say nothing about new structures."
    elif name == "valid" and evidence.progress.held_out_until:
        yield (
            f"These errors are from {evidence.after[name]['model']}. After it, the validation "
            "frames joined the training data."
        )


def _rate(evidence: Evidence) -> Iterator[Problem]:
    settings, progress, lr = evidence.settings, evidence.progress, f"{evidence.settings.lr:g}"
    if evidence.drift is None or not progress.history or not evidence.gains("train"):
        return
    letter, start = next(iter(evidence.errors("train", of_start=True).items()))
    errors = [row.get(f"train_mae_{letter}", 0) for row in progress.history]
    worst = max(errors)
    gains = evidence.gains(evidence.judged_set)
    drift = max(row.get("drift", evidence.drift) for row in progress.history)
    has_halved = bool(gains) and gains[0] > 1 - 1 / CLEAR_FACTOR
    # A run may gain much at first, and still go astray.
    if is_astray := errors[-1] > CLEAR_FACTOR * max(min(errors), SMALL_ERRORS[letter]):
        start, worst = min(errors), errors[-1]
    if worst > CLEAR_FACTOR * start and drift > SAFE_DRIFT and (is_astray or not has_halved):
        label, unit = UNITS[letter]
        finding = (
            f"The learning rate, {lr}, is too high: it drove the training {label} error from "
            f"{_milli(start)} up to {_milli(worst)} {unit}."
        )
        yield Problem("rate_too_high", finding, _other_rate(settings, 1 / 3))
    elif max(evidence.gains("train")) < SMALL_GAIN and drift < SMALL_GAIN * SAFE_DRIFT:
        finding = (
            f"The model has hardly changed, even on its training frames. The learning rate, {lr}, "
            f"is too low for {_counted(progress.steps_taken(settings), 'step')}."
        )
        is_short = "lr" not in settings.given and not settings.chooses_length
        remedy = f"{NEW_RUN} without --epochs." if is_short else _other_rate(settings, 10)
        yield Problem("rate_too_low", finding, remedy)


def _no_gain(evidence: Evidence) -> Iterator[Problem]:
    settings, name = evidence.settings, evidence.judged_set
    statistics, frames = evidence.after.get(name, {}), f"the {SET_NAMES[name]} frames"
    before, after = evidence.errors(name, of_start=True), evidence.errors(name)
    remedy = (
        "Check the labels of the report's worst frames. If they are right, add more frames of the "
        "same kind."
    )
    remedy = _other_rate(settings, 1 / 3) if "lr" in settings.given else remedy
    if evidence.drift is None:
        size = statistics.get("force_rms", 0) * ("f" in after)
        if size > SMALL_ERRORS["f"] and statistics["errors"]["rmse_f"] > (1 - SMALL_GAIN) * size:
            finding = f"On {frames}, the model's forces are hardly better than forces of zero."
            yield Problem("no_gain", finding, f"{NEW_RUN} without --lr and --epochs.")
    elif not evidence.progress.best_epoch or max(evidence.gains(name), default=1) <= 0:
        yield Problem("no_gain", f"On {frames}, the model is no better than the start.", remedy)
    else:
        for letter, start in before.items():
            if after.get(letter, 0) > (1 + SMALL_GAIN) * start:
                finding = f"On {frames}, the {UNITS[letter][0]} error is higher than the start's."
                growth = settings.energy_loss_growth * (3 if letter == "e" else 1 / 3)
                remedy = f"{NEW_RUN} with --energy_loss_growth {growth:.2g}."
                yield Problem("worse_label", finding, remedy)


def _other_rate(settings: Settings, factor: float) -> str:
    if "lr" in settings.given and settings.keep_general:
        return f"{NEW_RUN} without --lr. It then finds a rate by itself."
    return f"{NEW_RUN} with --lr {factor * settings.lr:.2g}."


def _missing_groups(evidence: Evidence) -> Iterator[Problem]:
    trained = evidence.after.get("train", {})
    for name in ("test",) if evidence.is_drawn else ("test", "valid"):
        for key in ("by_config_type", "by_element"):
            groups, known = evidence.after.get(name, {}).get(key, {}), trained.get(key, {})
            # Training files without names, or with one for each frame, cannot be compared by name.
            has_names = any(group and own["count"] > 1 for group, own in known.items())
            missing = [
                group
                for group in groups
                if group and known and group not in known
                if has_names or _standing_out(groups, group)
            ]
            for group in missing[:MOST_NAMED]:
                letters = _standing_out(groups, group) or list(UNITS)
                errors = " and ".join(filter(None, (_error_of(groups, group, n) for n in letters)))
                finding = (
                    f"The {SET_NAMES[name]} data has the {GROUPINGS[key]} {group}, which the "
                    f"training data lacks.{f' Its error is {errors}.' * bool(errors)}"
                )
                remedy = f"Add frames of {group} to the training data, and train again."
                yield Problem("missing_group", finding, remedy)


def _unfitted_groups(evidence: Evidence) -> Iterator[Problem]:
    """Those that stand out in the training data, unless most of their error is gone."""
    ratios = dict(zip("efs", evidence.settings.loss_ratios, strict=True))
    for key, kind in GROUPINGS.items():
        groups = evidence.after.get("train", {}).get(key, {})
        before = evidence.before.get("train", {}).get(key, {})
        found = [
            (groups[group][f"mae_{letter}"] / SMALL_ERRORS[letter], group, letter)
            for group in groups
            for letter in _standing_out(groups, group)
            if ratios[letter]
            and CLEAR_FACTOR * groups[group][f"mae_{letter}"]
            > before.get(group, {}).get(f"mae_{letter}", 0)
        ]
        for _, group, letter in sorted(found, reverse=True)[:MOST_NAMED]:
            named = f"The {kind} {group}" if group else f"The group without a {kind}"
            finding = (
                f"{named} is not fitted: its {UNITS[letter][0]} error in training is "
                f"{_error_of(groups, group, letter)}."
            )
            remedy = f"Check the labels of {group or 'that group'}, and add more such frames"
            if not evidence.settings.chooses_length:
                remedy = f"{NEW_RUN} without --epochs. If that does not help, c{remedy[1:]}"
            elif key == "by_config_type" and group:
                remedy += ", or weigh them more with --config_type_weights"
            yield Problem("unfitted_group", finding, f"{remedy}.")


def _standing_out(groups: dict[str, Row], group: str) -> list[str]:
    """The letters of the labels for which its error does."""
    # A large group cannot: hot frames beside cold ones just have larger forces.
    if STANDING_OUT * groups[group]["count"] > sum(own["count"] for own in groups.values()):
        return []
    return [
        letter
        for letter, small in SMALL_ERRORS.items()
        if (error := groups[group].get(f"mae_{letter}", 0)) > small
        and error > STANDING_OUT * _others_error(groups, group, letter)
    ]


def _others_error(groups: dict[str, Row], group: str, letter: str) -> float:
    """NaN if there are no others."""
    key = f"mae_{letter}"
    others = [own for name, own in groups.items() if name != group and key in own]
    count = sum(own["count"] for own in others)
    return sum(own["count"] * own[key] for own in others) / count if count else math.nan


def _error_of(groups: dict[str, Row], group: str, letter: str) -> str:
    if (error := groups[group].get(f"mae_{letter}")) is None:
        return ""
    others = _others_error(groups, group, letter)
    return f"{_milli(error)} {UNITS[letter][1]}" + f" (the others: {_milli(others)})" * (
        others >= 0
    )


def _too_little_data(evidence: Evidence) -> Iterator[Problem]:
    name = evidence.judged_set
    held_out, trained = (evidence.errors(own).get("f", 0) for own in (name, "train"))
    if trained and held_out > max(CLEAR_FACTOR * trained, SMALL_ERRORS["f"]):
        finding = (
            f"The force error is {_milli(trained)} meV/Å in training, but {_milli(held_out)} on "
            f"the {SET_NAMES[name]} frames. So the training data does not cover those."
        )
        yield Problem("too_little_data", finding, "Add frames like the report's worst ones.")


def _forgetting(evidence: Evidence) -> Iterator[Problem]:
    if (record := evidence.record).has_forgotten:
        finding = (
            f"The model has forgotten other materials: its drift is "
            f"{_milli(record.drift)} meV/Å, and the limit is {_milli(DRIFT_LIMIT)}. It "
            f"refuses to predict for elements other than {symbols(record.served_elements)}."
        )
        remedy = "Use it for structures like your data, and the starting model for all others."
        yield Problem("forgetting", finding, remedy)


def _holes(evidence: Evidence) -> Iterator[Problem]:
    pairs = [own for own in (evidence.holes or {}).get("pairs", ()) if own["model"]["has_hole"]]
    if pairs:
        names = ", ".join(own["elements"] for own in pairs)
        finding = f"The model has a hole for {names}: such atoms may collapse in very hot dynamics."
        if all(own.get("start", {}).get("has_hole") for own in pairs):
            finding += " So has the start."
        remedy = "Before hot dynamics, add frames with shorter distances, as from compressed cells."
        yield Problem("hole", finding, remedy)


def _all_clear(evidence: Evidence, problems: set[str]) -> Iterator[str]:
    trained = evidence.after.get("train", {})
    has_groups = any(len(trained.get(key, ())) > 1 for key in ("by_config_type", "by_file"))
    if has_groups and not problems - {"hole", "forgetting"}:
        yield "No group of the training frames is fitted much worse than the others."
    if evidence.holes and "hole" not in problems:
        yield "No hole was found."
    if evidence.drift is not None and "forgetting" not in problems and not evidence.record.types:
        drift = max(evidence.drift, evidence.record.drift)
        side = "within" if drift <= DRIFT_LIMIT else "beyond"
        yield (
            f"The drift on other materials is {_milli(drift)} meV/Å, {side} the limit of "
            f"{_milli(DRIFT_LIMIT)}."
        )


def _without_problems(evidence: Evidence) -> str:
    progress, settings = evidence.progress, evidence.settings
    is_cut_short = not settings.chooses_length or progress.epoch >= settings.epochs
    # The validation errors end where those frames joined, and say nothing of later extensions.
    is_cut_short &= not 0 < progress.held_out_until < epochs_before_decay(progress.epoch)
    if evidence.judged_set == "train":
        return "Score the model on frames that it has not seen, with `predict`."
    if is_cut_short and still_pays(progress, settings):
        return f"The errors were still falling. To go on, add --epochs {2 * progress.epoch}."
    return "Check what you will publish, such as lattice and elastic constants, with `properties`."


def _milli(value: float) -> str:
    return f"{1e3 * value:.3g}" if abs(value) < 0.1 else f"{1e3 * value:,.0f}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
