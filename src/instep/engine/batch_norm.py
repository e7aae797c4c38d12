"""BatchNorm over the global batch, on any device.

That is `nn.SyncBatchNorm`'s meaning, and any BatchNorm's where the workers' shares are the
micro-batches. The workers' sums are added in a fixed order, so exact mode keeps its bits.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from instep.base.batches import MicroBatch
from instep.base.means import widened
from instep.comm.collectives.group import Group
from instep.engine.hooks import Hook, Pass
from instep.errors import UsageError
from instep.internals import BatchNorm
from instep.world import World


class LeftEarly(UsageError):
    """Another worker's pass has ended, while this one still has sums to add with it."""


class GlobalBatchNorm(Hook):
    """Wraps the layers' `forward` for the length of a pass."""

    def __init__(self, world: World, group: Group, model: nn.Module, modules: nn.Module) -> None:
        self._world, self._group, self._model, self._trains = world, group, model, False
        self._all = [each for each in modules.modules() if isinstance(each, BatchNorm)]
        self._synced = [each for each in self._all if isinstance(each, nn.SyncBatchNorm)]

    def begin(self, this: Pass) -> bool:
        is_shared = this.batch.cut == "workers" and not self._group.singleton
        self._layers = self._all if is_shared else self._synced
        self.wakes_at = 0 if self._all else math.inf
        # After an evaluation, `loss_fn` itself may be what calls `train()`.
        may_train = self._trains and not self._model.training
        self._trains = may_train or any(m.training or m.running_mean is None for m in self._layers)
        if not self._trains or not self._layers:
            return False
        mine = sum(bool(each.samples) for each in this.batch.micro_batches)
        # The most micro-batches of any worker, and a bit for each worker that has one.
        most, busy = self._group.combine(
            "step",
            (mine, bool(mine) << self._world.rank),
            lambda a, b: (max(a[0], b[0]), a[1] | b[1]),
        )
        if most > 1:
            share = -(-this.batch.global_samples // self._world.size)
            remedy = f"Leave out micro_batch or raise it to {share}"
            raise UsageError(
                f"SyncBatchNorm needs the whole global batch at once, but a worker has {most} "
                f"micro-batches. {'Cut fewer' if this.batch.cut == 'script' else remedy}, or use "
                "more workers. Or use plain BatchNorm, whose group is then the micro-batch."
            )
        ranks = [rank for rank in self._group.members if busy >> rank & 1]
        self._peers, self._is_over, this.exchanges = self._group.among(ranks), False, True
        self._is_paused, self._shared = False, this.shared
        self._replacing = replacing_batch_norm(self._layers, self._normalise)
        self._replacing.__enter__()
        return True

    def end_micro_batches(self) -> Sequence[int]:
        self._replacing.__exit__(None, None, None)
        self.between_passes()
        return ()

    def between_passes(self) -> None:
        # A worker that still waits for a sum learns that none will come.
        if not self._is_over and not self._is_paused:
            self._exchange(None)
        self._is_paused = True

    def before_forward(self, micro_batch: MicroBatch) -> None:
        self._is_paused = False

    def _normalise(self, layer: int, *arguments: Any, **settings: Any) -> torch.Tensor:
        """A `GlobalLoss`'s loss has all rows on every worker."""
        found = (
            None
            if self._is_paused
            else _over_workers(partial(self._add_up, layer), self._shared, *arguments, **settings)
        )
        settings["training"] = True
        return F.batch_norm(*arguments, **settings) if found is None else found

    def _add_up(self, layer: int, tensor: torch.Tensor) -> torch.Tensor:
        total = None if self._is_over else self._exchange((layer, tensor.detach().cpu().numpy()))
        if total is None:
            self._is_over = True
            raise LeftEarly(
                "The workers' passes do not run the same BatchNorm layers, so these cannot "
                "normalise over the global batch. Give the Loader a micro_batch, which is then "
                "their group."
            )
        return torch.tensor(total[1], device=tensor.device)

    def _exchange(self, mine: tuple[int, np.ndarray] | None) -> Any:
        def add(a: Any, b: Any) -> Any:
            return (a[0], a[1] + b[1]) if a and b and a[0] == b[0] else None

        return self._peers.combine_within_pass("BatchNorm", mine, add)


@contextmanager
def replacing_batch_norm(layers: Sequence[Any], normalise: Callable[..., Any]) -> Iterator[None]:
    """Within the block those layers call `normalise` where they would take a batch's statistics.

    It gets the layer's number first. It replaces `F.batch_norm` alone,
    so a subclass keeps the rest of its own `forward`.
    """
    own = [vars(layer).get("forward") for layer in layers]
    for number, layer in enumerate(layers):
        is_synced = isinstance(layer, nn.SyncBatchNorm)
        forward = partial(_as_plain_batch_norm, layer) if is_synced else layer.forward
        vars(layer)["forward"] = partial(_under, _Replacing(partial(normalise, number)), forward)
    try:
        yield
    finally:
        for layer, forward in zip(layers, own, strict=True):
            del layer.forward
            vars(layer).update({"forward": forward} if forward else {})


def _as_plain_batch_norm(layer: nn.SyncBatchNorm, *args: Any, **kwargs: Any) -> Any:
    """torch's `forward` would make collective calls of its own, also under a subclass's."""
    kind: Any = nn.SyncBatchNorm
    own, kind.forward = kind.forward, BatchNorm.forward
    try:
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        kind.forward = own


@torch.compiler.disable
def _under(mode: TorchFunctionMode, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with mode:
        return forward(*args, **kwargs)


class _Replacing(TorchFunctionMode):
    def __init__(self, normalise: Callable[..., Any]) -> None:
        super().__init__()
        self._normalise = normalise

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `F.batch_norm` passes on all but its first three arguments by name.
        if function is F.batch_norm and kwargs["training"]:
            return self._normalise(*args, **{k: v for k, v in kwargs.items() if k != "training"})
        return function(*args, **kwargs or {})


class _Sum(torch.autograd.Function):
    """Each worker's loss depends on the sum, so its gradient is a sum over the workers too."""

    @staticmethod
    def forward(context: Any, part: torch.Tensor, add_up: Any) -> torch.Tensor:
        context.add_up = add_up
        return add_up(part)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Sum.apply(gradients[0], context.add_up), None


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance, by BatchNorm's own kernel, which has no derivative."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean, variance = (values.new_zeros(values.shape[1]) for _ in range(2))
        if values.numel():
            mean, variance = torch.batch_norm_update_stats(values, None, None, 0)
        context.save_for_backward(values, mean)
        return mean, variance

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        values, mean = context.saved_tensors
        of_mean, of_variance = (each / values[:, 0].numel() for each in gradients)
        slope, shape = 2 * of_variance, (-1, *[1] * (values.ndim - 2))
        return (values * slope.view(shape)).add_((of_mean - slope * mean).view(shape))


def _over_workers(
    add_up: Any,
    shared: list[torch.Tensor],
    input: torch.Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    momentum: float,
    eps: float,
) -> torch.Tensor | None:
    """None where no worker has a row."""
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    own, channels = values[:, 0].numel(), values.shape[1]
    mean, variance = map(widened, _Moments.apply(values))
    mine = torch.cat([mean, variance + mean.square(), mean.new_ones(1)]) * own
    sums = _Sum.apply(mine, add_up)
    if not (count := sums[-1].item()):
        return None
    shared += [sums] * sums.requires_grad
    if count == 1:
        raise UsageError(
            "A global batch of one sample met BatchNorm, which needs two. Pass drop_last=True."
        )
    mean, squares = (sums[:-1] / count).split(channels)
    variance = (squares - mean.square()).clamp(min=0)
    if running_mean is not None:
        running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.lerp_((variance.detach() * count / (count - 1)).to(running_var.dtype), momentum)
    # torch's fast kernel takes the statistics for constants. So their gradient goes through its
    # weight and bias, which are changed by as much as the true statistics differ from those.
    fixed_mean, fixed_variance = (each.detach().to(values.dtype) for each in (mean, variance))
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    gain = scale * (widened(fixed_variance) + eps).sqrt()
    shift = scale * (fixed_mean - mean) + (0 if bias is None else bias)
    gain, shift = gain.to(values.dtype), shift.to(values.dtype)
    return F.batch_norm(values, fixed_mean, fixed_variance, gain, shift, False, 0, eps).to(
        input.dtype
    )
