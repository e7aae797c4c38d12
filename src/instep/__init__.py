"""Data-parallel training in which the number of workers changes only how long a run takes.

Terms, as used in the code, the flags and the messages:

worker        one process, with one device
host          the workers that the launcher put on one machine
global batch  the samples of one step, over all workers
micro-batch   the part of a global batch that one forward pass sees
local batch   one worker's micro-batches of a global batch
step          one global batch trained on
lane          the part of a stream that feeds one micro-batch of every step
replica       one copy of the weights; under all-reduce the whole job is one replica
shard         the rows of a parameter that one worker holds, where a model is sharded
unit          a module whose shards are gathered together
round         the steps between two averagings of the replicas
run           all steps, over any number of restarts, and the folder that records them
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from instep.version import __version__ as __version__

if TYPE_CHECKING:
    from instep.adapters.prepare import prepare as prepare
    from instep.base.means import Mean as Mean
    from instep.base.means import Sum as Sum
    from instep.checkpoint.keep import Keep as Keep
    from instep.checkpoint.saved_run import Checkpoint as Checkpoint
    from instep.checkpoint.saved_run import SavedRun as SavedRun
    from instep.data.dealer import Dealer as Dealer
    from instep.data.lanes.stream import Stream as Stream
    from instep.data.loader import Loader as Loader
    from instep.engine.carried import carried as carried
    from instep.engine.engine import Engine as Engine
    from instep.engine.global_loss import GlobalLoss as GlobalLoss
    from instep.errors import CheckpointError as CheckpointError
    from instep.errors import DataError as DataError
    from instep.errors import InstepError as InstepError
    from instep.errors import MismatchError as MismatchError
    from instep.errors import NonFiniteError as NonFiniteError
    from instep.errors import UsageError as UsageError
    from instep.errors import WorkerError as WorkerError
    from instep.launcher.function import launch as launch
    from instep.parallel.sharded.shard import shard as shard
    from instep.parallel.sync import AllReduce as AllReduce
    from instep.parallel.sync import DiLoCo as DiLoCo
    from instep.parallel.sync import LocalSGD as LocalSGD
    from instep.tensors.weights import fingerprint as fingerprint
    from instep.trainer.evaluation import evaluate as evaluate
    from instep.trainer.evaluation import predict as predict
    from instep.trainer.trainer import Trainer as Trainer
    from instep.world import World as World
    from instep.world import init as init

# Names load on first use, so that the command line and the launcher never import torch.
_NAMES = {
    "adapters.prepare": "prepare",
    "data.dealer": "Dealer",
    "engine.carried": "carried",
    "engine.engine": "Engine",
    "checkpoint.keep": "Keep",
    "checkpoint.saved_run": "Checkpoint SavedRun",
    "data.lanes.stream": "Stream",
    "data.loader": "Loader",
    "errors": "CheckpointError DataError InstepError MismatchError NonFiniteError UsageError "
    "WorkerError",
    "trainer.evaluation": "evaluate predict",
    "engine.global_loss": "GlobalLoss",
    "launcher.function": "launch",
    "base.means": "Mean Sum",
    "parallel.sharded.shard": "shard",
    "parallel.sync": "AllReduce DiLoCo LocalSGD",
    "trainer.trainer": "Trainer",
    "tensors.weights": "fingerprint",
    "world": "World init",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'instep' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"instep.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
