"""The values of `sync`: how the workers agree on one model."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import torch

from instep.comm.collectives.compression import KINDS
from instep.errors import UsageError, whole_number

Every = int | Literal["epoch"]


@dataclass(frozen=True)
class AllReduce:
    """Every step applies the gradient of the whole global batch. The job is one replica.

    `compress` is "bf16" or "int8", to send the gradient in 2 or about 1 byte a value.
    `dtype=torch.bfloat16` holds and adds it in that type, as DDP does for a model in bf16. By
    default that is float32 or wider, so that rounding depends less on the number of workers.
    """

    compress: str | None = None
    _: KW_ONLY
    dtype: torch.dtype | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.dtype not in (None, torch.bfloat16) or (self.dtype and self.compress):
            raise UsageError("AllReduce's dtype must be torch.bfloat16, and goes without compress.")
        _check_compress(self.compress)


@dataclass(frozen=True)
class DiLoCo:
    """Replicas train apart for a round, and then take one outer step together.

    With `g` the mean of (the round's first weights - a replica's last), weighed by the replicas'
    loss counts, the outer step is Nesterov's:

        velocity = momentum * velocity + g
        weights  = the round's first weights - lr * (g + momentum * velocity)

    It moves parameters only; running statistics are averaged. `every` is a number of steps or
    "epoch". With `per_host`, a host's workers all-reduce and the hosts are the replicas.
    See Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models", 2023.
    """

    every: Every
    lr: float = 0.7
    momentum: float = 0.9
    _: KW_ONLY
    compress: str | None = None
    per_host: bool = False

    def __post_init__(self) -> None:
        if self.every != "epoch":
            whole_number('every (unless it is "epoch")', self.every)
        if not self.lr > 0 or not 0 <= self.momentum < 1:
            raise UsageError(
                "DiLoCo needs lr > 0 and 0 <= momentum < 1, "
                f"not lr={self.lr} and momentum={self.momentum}."
            )
        _check_compress(self.compress)


class LocalSGD(DiLoCo):
    """Replicas train apart for a round, and are then averaged: DiLoCo at rate 1, no momentum."""

    def __init__(
        self, every: Every, *, compress: str | None = None, per_host: bool = False
    ) -> None:
        super().__init__(every, 1.0, 0.0, compress=compress, per_host=per_host)

    def __repr__(self) -> str:
        return f"LocalSGD({self.every!r}, compress={self.compress!r}, per_host={self.per_host})"


def _check_compress(compress: str | None) -> None:
    if compress is not None and compress not in KINDS:
        raise UsageError(f'compress must be None, "bf16" or "int8", not {compress!r}.')


def check_sync(sync: Any, exact: bool, precision: str) -> None:
    if not isinstance(sync, AllReduce | DiLoCo):
        raise UsageError(f"sync must be AllReduce(), LocalSGD(n) or DiLoCo(n), not {sync!r}.")
    if precision == "fp16" and isinstance(sync, AllReduce) and sync.compress:
        raise UsageError(
            "A compressed all-reduce carries its rounding error from step to step, which fp16's "
            'changing loss scale would distort. Use precision="bf16".'
        )
    if exact and isinstance(sync, DiLoCo):
        name = type(sync).__name__
        raise not_exact(f"with {name} the workers are part of the algorithm. Use all-reduce")
    if exact and sync.compress:
        raise not_exact("compression rounds each worker's share by itself. Leave out compress")


def not_exact(reason: str) -> UsageError:
    return UsageError(
        f"Exact mode cannot give the same bits on any number of workers: {reason}, or turn "
        "exact mode off."
    )
