"""`prepare`: finds a trainer's adapter, and imports no framework that the script has not."""

from importlib import import_module
from typing import TypeVar

import instep
from instep.extras import require_recent

T = TypeVar("T")
#: For the package that defines `Trainer`: its distribution, and its adapter.
_FRAMEWORKS = {
    "transformers": ("transformers", "hugging_face"),
    "lightning": ("lightning", "lightning"),
    "pytorch_lightning": ("pytorch-lightning", "lightning"),
}


def prepare(trainer: T, *, global_batch: int | None = None, exact: bool = False) -> T:
    """Make a transformers, TRL, sentence-transformers or Lightning trainer run on many workers.

    On any number of them it then computes what the unchanged script computes in one process. The
    trainer's accumulation steps are the micro-batches, which instep deals to the workers. Every
    worker must call it. It returns the same trainer.

    Args:
        global_batch: Set the accumulation steps so that a step has this many samples.
        exact: Give the same bits on any number of workers.
    """
    if global_batch is not None and (type(global_batch) is not int or global_batch < 1):
        raise instep.UsageError(f"global_batch must be a positive int, not {global_batch!r}.")
    for kind in type(trainer).__mro__:
        package = kind.__module__.partition(".")[0]
        if kind.__name__ == "Trainer" and package in _FRAMEWORKS:
            distribution, adapter = _FRAMEWORKS[package]
            require_recent(distribution)
            import_module(f"instep.adapters.{adapter}").prepare(trainer, global_batch, exact)
            return trainer
    raise instep.UsageError(
        f"prepare takes a Trainer of transformers or Lightning, not a {type(trainer).__name__}. "
        "For a loop of your own, use instep.Engine."
    )
