"""How long to wait before trying again."""

import math
import random
from dataclasses import dataclass

from headrace._checks import check_duration
from headrace._errors import ArgumentError


@dataclass(frozen=True, slots=True)
class Backoff:
    """Waits that start at `initial` seconds and grow by `factor` up to `maximum`.

    Each wait is shortened at random by up to the share `jitter`, so that messages that failed
    together do not come back together.
    """

    initial: float = 0.1
    maximum: float = 30.0
    factor: float = 2.0
    jitter: float = 0.2

    def __post_init__(self) -> None:
        for name in ("initial", "maximum"):
            seconds = check_duration(name, getattr(self, name), allow_zero=True)
            object.__setattr__(self, name, seconds)
        if self.maximum < self.initial:
            raise ArgumentError(f"maximum must be at least initial ({self.initial})")
        if not isinstance(self.factor, int | float) or not 1 <= self.factor < math.inf:
            raise ArgumentError(f"factor must be a number, 1 or more, not {self.factor!r}")
        if not isinstance(self.jitter, int | float) or not 0 <= self.jitter <= 1:
            raise ArgumentError(f"jitter must be a number from 0 to 1, not {self.jitter!r}")

    def delay(self, failures: int) -> float:
        """The seconds to wait after that many failures in a row."""
        try:
            grown = self.initial * math.pow(self.factor, failures - 1)
        except OverflowError:
            grown = self.maximum
        return min(grown, self.maximum) * (1 - self.jitter * random.random())


DEFAULT_REDELIVERY = Backoff()
