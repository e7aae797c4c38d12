"""What is shown and written while the loop runs: the progress bar, the log and the speed."""

import sys
import time
from contextlib import suppress

from tqdm import tqdm

from instep.comm.watchdog import pace
from instep.errors import CheckpointError
from instep.storage.run_folder import RunFolder
from instep.tracking.meter import Meter
from instep.tracking.metrics_log import MetricsLog
from instep.world import World

_TICK_SECONDS, _SECONDS_BETWEEN_LINES = 0.25, 10
# Speed is noted each second at first, and then at gaps that grow with the run's age.
_SPEED_GAP = 1 / 200
# A run says once that it mostly waits, when it has trained for this long.
_SECONDS_BEFORE_ADVICE = 20


class Monitor:
    """All methods are local."""

    def __init__(
        self, world: World, folder: RunFolder, log: MetricsLog, meter: Meter, progress: bool
    ) -> None:
        self._world, self._folder, self._log, self.meter = world, folder, log, meter
        self._shows_progress = progress and world.is_main
        self._progress: Progress | None = None
        self._began = self._next_tick = self._next_speed = time.monotonic()
        self._slow_workers = pace.SlowWorkers()
        self._may_advise = world.is_main and world.size > 1

    def start(self, steps: int, epochs: int, total_steps: int | None) -> None:
        world = self._world
        self._folder.add_event("start", step=steps, workers=world.size, hosts=len(world.hosts))
        if self._shows_progress:
            self._progress = Progress(total_steps, epochs, steps)
        self.meter.start()

    def tick(self, epoch: int, steps: int, last: bool = False) -> None:
        """Show and write what has happened, a few times a second."""
        now = time.monotonic()
        if now < self._next_tick and not last:
            return
        self._next_tick = now + _TICK_SECONDS
        self._log.write()
        if self._folder.is_writer:
            self._folder.logs.upload_if_due()
        if not (recent := self.meter.recent()):
            return
        self._compare_paces(steps)
        if self._progress:
            self._progress.show(epoch, steps, *recent)
        if now >= self._next_speed or last:
            self._next_speed = now + max(1, (now - self._began) * _SPEED_GAP)
            self._folder.add_event("speed", step=steps, samples_per_second=recent[1])
        if self._may_advise and (share := self.meter.waiting_share(_SECONDS_BEFORE_ADVICE)) > 0.5:
            self._may_advise = False
            self._world.note(
                f"worker 0 spends {share:.0%} of its time waiting for the others. Over a slow "
                "link, try LocalSGD, DiLoCo or compress=, or a larger global batch; "
                "`instep doctor` measures the link."
            )

    def _compare_paces(self, steps: int) -> None:
        """The watchdogs carry each worker's pace to worker 0, so no step waits for that."""
        world = self._world
        if (watchdog := world.job.watchdog) is None or (mine := self.meter.pace()) is None:
            return
        watchdog.pace = mine
        for lag in self._slow_workers.add(watchdog.relay.paces()) if world.is_main else ():
            text = pace.describe(lag, world.job.host_names[lag.rank])
            world.note(text)
            self._folder.add_event("slow worker", step=steps, rank=lag.rank, text=text)

    def stop(self, epoch: int, steps: int) -> None:
        # This also runs after a failed write, whose error a second failure must not replace.
        with suppress(CheckpointError):
            self.tick(epoch, steps, last=True)
        self.meter.stop()
        if self._progress:
            self._progress.close()
        self._progress = None


class _Bar(tqdm):
    monitor_interval = 0  # No thread: the trainer redraws.


class Progress:
    """One bar for the whole job, or plain lines where there is no terminal."""

    def __init__(self, total_steps: int | None, epochs: int, steps: int) -> None:
        self._total, self._epochs = total_steps, epochs
        self._began = self._printed = time.monotonic()
        self._first_step, self._line, self._bar = steps, "", None
        if sys.stderr.isatty():
            self._bar = _Bar(total=total_steps, bar_format=" ", dynamic_ncols=True)

    def show(self, epoch: int, steps: int, loss: float, samples_per_second: float) -> None:
        now = time.monotonic()
        title = f"epoch {min(epoch + 1, self._epochs)}"
        title += f"/{self._epochs}" if self._epochs < sys.maxsize else ""
        parts = [f"step {steps}" + (f"/{self._total}" if self._total else "")]
        parts.append(f"recent loss {loss:.4g}")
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
