"""One progress bar for the whole job, or plain lines where there is no terminal."""

import sys
import time

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 10


class _Bar(tqdm):
    monitor_interval = 0  # No thread: the trainer redraws.


class Progress:
    def __init__(self, total_steps: int | None, epochs: int, steps: int) -> None:
        self._total, self._epochs = total_steps, epochs
        self._began = self._printed = time.monotonic()
        self._first_step = steps
        self._line = ""
        self._bar = None
        if sys.stderr.isatty():
            self._bar = _Bar(total=total_steps, bar_format=" ", dynamic_ncols=True)

    def show(self, epoch: int, steps: int, loss: float, samples_per_second: float) -> None:
        now = time.monotonic()
        title = f"epoch {min(epoch + 1, self._epochs)}/{self._epochs}"
        parts = [f"step {steps}" + (f"/{self._total}" if self._total else ""), f"loss {loss:.4g}"]
        parts.append(f"{samples_per_second:,.{int(samples_per_second < 100)}f} samples/s")
        if self._total and self._first_step < steps < self._total:
            left = (now - self._began) / (steps - self._first_step) * (self._total - steps)
            parts.append(f"{tqdm.format_interval(left)} left")
        if self._bar is not None:
            self._bar.n = min(steps, self._total or steps)
            self._bar.bar_format = title + (" |{bar}| " if self._total else "  ") + "  ".join(parts)
            self._bar.refresh()
            return
        self._line = "  ".join([title, *parts])
        if now - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = now
            self._print()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._print()

    def _print(self) -> None:
        if self._line:
            print(self._line, file=sys.stderr, flush=True)
        self._line = ""
