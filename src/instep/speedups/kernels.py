"""Faster ways to run some of torch's CPU operators.

Pooling in torch's usual layout works on one number at a time, and in channels-last layout on many
channels at once. Both make the same comparisons and additions in the same order, so going through
the other layout changes no bit.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch

from instep import internals

_LAST = torch.channels_last
# Below these, changing the layout costs more than it saves.
_LEAST_ELEMENTS, _LEAST_PLANES, _LEAST_WINDOW = 1 << 15, 8, 9
# Below this many multiplications, calling oneDNN does.
_LEAST_PRODUCT = 1 << 23
_TRIED_PASSES = 4
_held: WeakValueDictionary[str, Any] = WeakValueDictionary()


class FasterPooling:
    """Stands in for torch's pooling kernels while it is held, unless the first passes gain nothing.

    Putting them in place for each pass would cost most of the gain.
    """

    #: The calls, of any holder, that took the faster way.
    gains = 0

    def __init__(self) -> None:
        kernels: dict[str, Any] = {"max_pool2d_with_indices": _max_pool, "avg_pool2d": _avg_pool}
        self._library = _in_place("pooling", kernels | {"avg_pool2d_backward": _avg_pool_backward})
        self._passes, self._gains_before = 0, FasterPooling.gains

    def count_pass(self) -> None:
        self._passes += 1
        if self._passes == _TRIED_PASSES and FasterPooling.gains == self._gains_before:
            self._library = None


def _in_place(name: str, kernels: dict[str, Any]) -> object:
    """All holders share one: a second would call the first, which may be dropped before it."""
    if (found := _held.get(name)) is None:
        found = _held[name] = internals.replace_cpu_kernels(kernels)
    return found


def _as_channels(images: torch.Tensor) -> torch.Tensor:
    """Planes are pooled one by one, so images of few channels can count as one of many."""
    FasterPooling.gains += 1
    if images.shape[1] < _LEAST_PLANES:
        images = images.reshape(1, -1, *images.shape[2:])
    return images.contiguous(memory_format=_LAST)


def _as_given(result: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
    shape = (*images.shape[:2], *result.shape[2:])
    (out := result.new_empty(shape)).view(result.shape).copy_(result)
    return out


def _gains(images: torch.Tensor) -> bool:
    if images.ndim != 4 or images.dtype != torch.float32 or images.numel() < _LEAST_ELEMENTS:
        return False
    is_planar = images.is_contiguous() and not images.is_contiguous(memory_format=_LAST)
    return is_planar and images.shape[0] * images.shape[1] >= _LEAST_PLANES


def _max_pool(usual: Any, images: torch.Tensor, *options: Any) -> Any:
    if not _gains(images):
        return usual(images, *options)
    values, indices = usual(_as_channels(images), *options)
    return _as_given(values, images), _as_given(indices, images)


def _avg_pool(usual: Any, images: torch.Tensor, window: list[int], *options: Any) -> Any:
    if not _gains(images) or window[0] * window[-1] < _LEAST_WINDOW:
        return usual(images, window, *options)
    return _as_given(usual(_as_channels(images), window, *options), images)


def _avg_pool_backward(
    usual: Any, gradient: torch.Tensor, images: torch.Tensor, window: list[int], *options: Any
) -> Any:
    if not _gains(images) or window[0] * window[-1] < _LEAST_WINDOW:
        return usual(gradient, images, window, *options)
    gradient = _as_channels(gradient)
    like = torch.empty(
        (*gradient.shape[:2], *images.shape[2:]),
        memory_format=_LAST,
        device="cpu",
        dtype=images.dtype,
    )
    return _as_given(usual(gradient, like, window, *options), images)


class OnednnProducts:
    """Stands in for torch's matrix products while it is held. It is faster on some processors."""

    #: Set only during a tuned pass: oneDNN rounds otherwise, and the kernels serve the process.
    are_on = False

    def __init__(self) -> None:
        self._library = _in_place("products", {"mm": _mm, "addmm": _addmm})


def _is_large(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_product = a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0]
    if not (is_product and a.dtype == b.dtype == torch.float32):
        return False
    return len(a) * b.numel() >= _LEAST_PRODUCT and (b.is_contiguous() or b.t().is_contiguous())


def _mm(usual: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if OnednnProducts.are_on and _is_large(a, b):
        return internals.onednn_linear(a, b.t(), None)
    return usual(a, b)


def _addmm(usual: Any, bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **factors: Any) -> Any:
    is_bias = bias.shape == b.shape[1:] and bias.dtype == b.dtype and not factors
    if OnednnProducts.are_on and is_bias and _is_large(a, b):
        return internals.onednn_linear(a, b.t(), bias.contiguous())
    return usual(bias, a, b, **factors)
