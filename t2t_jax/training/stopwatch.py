"""Where a run's time goes."""

import contextlib
import time
from collections.abc import Iterator

ACTIVITIES = {"input": "waiting for input", "compile": "compiling", "validation": "validating", "save": "saving"}


class Stopwatch:
    """Adds up the time spent on each of `ACTIVITIES` since the process began to train."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)

    @contextlib.contextmanager
    def measure(self, activity: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._seconds[activity] += time.monotonic() - start

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def shares(self) -> dict[str, float]:
        """Such as {"input_share": 0.01, ...}."""
        elapsed = self.elapsed
        return {f"{activity}_share": seconds / elapsed for activity, seconds in self._seconds.items()}

    def describe(self) -> str:
        shares = self.shares()
        return ", ".join(f"{shares[f'{activity}_share']:.0%} {words}" for activity, words in ACTIVITIES.items())
