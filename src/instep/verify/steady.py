"""Runs a model so that a sample's result does not depend on its neighbours by design.

Dropout, sampled noise and BatchNorm all differ between two splits of a batch, and would hide a
loss that couples samples. So each random draw is replaced by a pattern that is the same for every
row, and BatchNorm uses its running statistics.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from instep.internals import BatchNorm, TorchDispatchMode, argument_names

_GOLDEN = (math.sqrt(5) - 1) / 2


class FixedNoise(TorchDispatchMode):
    def __init__(self, constant: bool) -> None:
        """The pattern runs along a tensor's last dimension, unless it is `constant`."""
        super().__init__()
        self._constant = constant

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*_promoted(operator, args), **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return result
        name = operator.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        given = dict(zip(argument_names(operator), args, strict=False)) | (kwargs or {})
        if name == "native_dropout" and given["train"] is not False:
            kept = self._uniform(result[0]) >= given["p"]
            return given["input"] * kept / (1 - given["p"]), kept.contiguous()
        if (
            isinstance(result, torch.Tensor)
            and (fixed := self._draw(name, given, result)) is not None
        ):
            result.copy_(fixed)
        return result

    def _uniform(self, like: torch.Tensor) -> torch.Tensor:
        length = 1 if self._constant or like.ndim < 2 else like.shape[-1]
        places = torch.arange(length, dtype=torch.float64, device=like.device)
        values = (0.4 + places * _GOLDEN).frac().clamp(0.02, 0.98)
        return (values if length > 1 else values[0]).expand(like.shape)

    def _draw(self, name: str, given: dict[str, Any], result: torch.Tensor) -> Any:
        uniform = self._uniform(result)
        match name:
            case "rand" | "uniform":
                low = given.get("from", 0)
                return low + uniform * (given.get("to", 1) - low)
            case "randn" | "normal":
                return given.get("mean", 0) + torch.special.ndtri(uniform) * given.get("std", 1)
            case "bernoulli":
                return uniform < given.get(
                    "p", given["self"] if result is not given["self"] else 0.5
                )
            case "exponential":
                return -uniform.log() / given.get("lambd", 1)
            case "randint" | "random":
                low, high = (
                    given.get("low", given.get("from", 0)),
                    given.get("high", given.get("to")),
                )
                return None if high is None else (low + uniform * (high - low)).floor()
            case "randperm":
                return torch.arange(len(result), device=result.device)
            case "multinomial":
                return given["self"].topk(min(result.shape[-1], given["self"].shape[-1])).indices
        return None


def _promoted(operator: Any, args: Any) -> Any:
    """A model that runs in float64 may meet float32 tensors of the script's own."""
    types = [each.dtype if isinstance(each, torch.Tensor) else None for each in args]
    if torch.float64 not in types or operator.overloadpacket.__name__.endswith("_"):
        return args
    return [
        each.double() if kind == torch.float32 else each
        for each, kind in zip(args, types, strict=True)
    ]


@contextmanager
def running_statistics(modules: list[nn.Module]) -> Iterator[None]:
    norms = [each for each in modules if isinstance(each, BatchNorm) and each.training]
    for norm in norms:
        norm.training = False
    try:
        yield
    finally:
        for norm in norms:
            norm.training = True
