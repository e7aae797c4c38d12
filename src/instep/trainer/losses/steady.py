"""Runs a model so that a sample's result does not depend on its neighbours by design.

Dropout, sampled noise and BatchNorm all differ between two splits of a batch, and would hide a
loss that couples samples. So each random draw is replaced by a pattern that is the same for every
row, and the parts of a batch are normalised by the whole one's statistics.
"""

import math
import re
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F

from instep.internals import TorchDispatchMode, argument_names

_PRODUCTS = re.compile(
    r"^(add|b|badd|addb)?mm$|^(add)?mv$|^convolution$|rnn(_layer)?$|attention(_for_cpu)?$"
)
_GOLDEN, _STARTS = (math.sqrt(5) - 1) / 2, (0.4, 0.02, 0.98)


class FixedNoise(TorchDispatchMode):
    def __init__(self, constant: bool, seed: int) -> None:
        """The pattern runs along a tensor's last dimension, unless it is `constant`.

        The `seed`, from 0 to 2, moves only a draw for a whole batch, such as mixup's weight.
        """
        super().__init__()
        self._constant, self._seed = constant, seed
        #: There were draws for each row, of a kind that has no pattern here.
        self.drew_unfixed = False

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        given = dict(zip(argument_names(operator), args, strict=False)) | (kwargs or {})
        if given.get("dropout_p"):  # A fused attention kernel's own.
            return operator(**given | {"dropout_p": 0.0})
        result = operator(*args, **(kwargs or {}))
        if name == "native_dropout" and given["train"] is not False:
            kept = self._uniform(result[0]) >= given["p"]
            return given["input"] * kept / (1 - given["p"]), kept.contiguous()
        if (
            isinstance(result, torch.Tensor)
            and (fixed := self._draw(name, given, result)) is not None
        ):
            result.copy_(fixed)
        elif isinstance(result, torch.Tensor) and result.numel() > 2:
            self.drew_unfixed = True
        return result

    def _uniform(self, like: torch.Tensor) -> torch.Tensor:
        length = 1 if self._constant or like.ndim < 2 else like.shape[-1]
        places = torch.arange(length, dtype=torch.float64, device=like.device)
        start = _STARTS[self._seed if like.numel() <= 2 else 0]
        values = (start + places * _GOLDEN).frac().clamp(0.02, 0.98)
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


class Jitter(TorchDispatchMode):
    """Rounds each long sum otherwise, to measure how far rounding can move a result."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        name, first = (
            operator.overloadpacket.__name__,
            result[0] if type(result) is tuple else result,
        )
        is_reduction = name in ("sum", "mean") and args[0].requires_grad
        if (is_reduction or _PRODUCTS.search(name)) and first.is_floating_point():
            self._seed += 1
            noise = torch.randn(
                first.shape, generator=torch.Generator().manual_seed(self._seed), device="cpu"
            )
            first.add_(first * noise.to(first) * _rounding(first))
        return result


def _rounding(tensor: torch.Tensor) -> float:
    """Half precision is added in float32, and a GPU may multiply float32 in 11 bits."""
    if tensor.dtype == torch.float32 and not tensor.is_cpu:
        return 2**-11
    return torch.finfo(tensor.dtype).eps * (1 if tensor.itemsize < 4 else 16)


class WholeStatistics:
    """Stands in for BatchNorm. It records a batch's statistics, and gives them to its parts."""

    def __init__(self) -> None:
        self._recorded: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        self.begin(records=True)

    def begin(self, records: bool) -> None:
        self._records, self._calls = records, Counter[int]()
        self._recorded = {} if records else self._recorded

    def __call__(
        self,
        key: int,
        input: torch.Tensor,
        mean: Any,
        _: Any,
        weight: Any,
        bias: Any,
        momentum: float,
        eps: float,
    ) -> Any:
        if self._records:
            values = input.detach().to(torch.promote_types(input.dtype, torch.float32))
            found = torch.var_mean(values, [0, *range(2, input.ndim)], correction=0)
            self._recorded.setdefault(key, []).append(found)
        # A checkpointed layer comes round again in the backward pass.
        variance, mean = self._recorded[key][self._calls[key] % len(self._recorded[key])]
        self._calls[key] += 1
        dtype = input.dtype if weight is None else weight.dtype
        return F.batch_norm(input, mean.to(dtype), variance.to(dtype), weight, bias, False, 0, eps)
