"""The numbers of the recipe that are no options. A run stores those that it began with."""

from typing import NamedTuple


class Tuning(NamedTuple):
    warm_up_part: float = 0.1  # of the steps, under a rate that decays to the end
    longest_warm_up: int = 500  # steps
    # Of --outer_steps. Twice this rate learns faster, but has blown up a new model.
    outer_interval: int = 8
    outer_lr: float = 0.35
    outer_momentum: float = 0.75


TODAYS_TUNING = Tuning()
