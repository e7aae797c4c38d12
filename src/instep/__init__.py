"""Data-parallel training in which the number of workers changes only how long a run takes.

Terms, as used in the code, the flags and the messages:

worker        one process, with one device
host          the workers that the launcher put on one machine
global batch  the samples of one step, over all workers
micro-batch   the part of a global batch that one forward pass sees
local batch   one worker's micro-batches of a global batch
step          one global batch trained on
replica       one copy of the weights; under all-reduce the whole job is one replica
round         the steps between two averagings of the replicas
run           all steps, over any number of restarts, and the folder that records them
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from instep.data.loader import Loader
    from instep.errors import (
        CheckpointError,
        DataError,
        InstepError,
        MismatchError,
        NonFiniteError,
        UsageError,
        WorkerError,
    )
    from instep.evaluation import evaluate, predict
    from instep.launcher.function import launch
    from instep.means import Mean
    from instep.parallel.settings import AllReduce, DiLoCo, LocalSGD
    from instep.trainer.trainer import Trainer
    from instep.weights import fingerprint
    from instep.world import World, init

__all__ = [
    "AllReduce",
    "CheckpointError",
    "DataError",
    "DiLoCo",
    "InstepError",
    "Loader",
    "LocalSGD",
    "Mean",
    "MismatchError",
    "NonFiniteError",
    "Trainer",
    "UsageError",
    "WorkerError",
    "World",
    "evaluate",
    "fingerprint",
    "init",
    "launch",
    "predict",
]

# Names load on first use, so that the command line and the launcher never import torch.
_HOMES = {
    **{name: "errors" for name in __all__ if name.endswith("Error")},
    "AllReduce": "parallel.settings",
    "DiLoCo": "parallel.settings",
    "Loader": "data.loader",
    "LocalSGD": "parallel.settings",
    "Mean": "means",
    "Trainer": "trainer.trainer",
    "World": "world",
    "evaluate": "evaluation",
    "fingerprint": "weights",
    "init": "world",
    "launch": "launcher.function",
    "predict": "evaluation",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("instep")
    if name not in _HOMES:
        raise AttributeError(f"module 'instep' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"instep.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
