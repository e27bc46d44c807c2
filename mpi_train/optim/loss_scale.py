"""Dynamic loss scaling for fp16. Ranks change it only on what they all know, so they agree."""

from dataclasses import dataclass

STEPS_BEFORE_GROWTH = 1000
LARGEST_SCALE = 2.0**24


@dataclass
class LossScale:
    value: float = 2.0**16  # a power of 2, so that scaling and unscaling round nothing
    good_steps: int = 0

    @property
    def is_unused(self) -> bool:
        return self == LossScale()

    def back_off(self) -> bool:
        """After an overflow. False if scaling cannot be its cause."""
        if self.value <= 1:
            return False
        self.value, self.good_steps = self.value / 2, 0
        return True

    def note_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps >= STEPS_BEFORE_GROWTH:
            self.value, self.good_steps = min(2 * self.value, LARGEST_SCALE), 0
