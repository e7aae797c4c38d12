"""TensorBoard as a tracker: a function that is called with each row of the log."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from instep.errors import UsageError
from instep.storage.run_folder import RunFolder
from instep.tracking.metrics_log import Row


class TensorBoard:
    def __init__(self, folder: RunFolder) -> None:
        if not folder.is_given:
            raise UsageError("TensorBoard's files go into the run's folder. Give a run_dir too.")
        if not find_spec("tensorboard"):
            raise UsageError("TensorBoard is not installed. Install it, or the extra of that name.")
        self._folder = folder.logs.path / "tensorboard"
        self._writer: Any = None
        self._last: Row = {}

    def __call__(self, row: Row) -> None:
        step = row["step"]
        if self._writer is None:
            # Purging hides what a killed attempt wrote from this step on.
            writer = import_module("torch.utils.tensorboard").SummaryWriter
            self._writer = writer(self._folder, purge_step=step, flush_secs=5)
        again = self._last.get("step") == step
        for name, value in row.items():
            known = again and self._last.get(name) == value
            if name != "step" and isinstance(value, int | float) and not known:
                self._writer.add_scalar(name, value, step)
        self._last = row

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()
