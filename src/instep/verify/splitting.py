"""Compares the loss of some samples with the losses of two uneven parts of them."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from instep import carry, means, rng
from instep.data import nested
from instep.device import CPU
from instep.global_loss import GlobalLoss
from instep.internals import BatchNorm
from instep.parallel.buffers import Buffers, SavedBuffers
from instep.step.losses import as_values
from instep.verify import steady

#: Each takes a start and a stop, and gives the batch of those samples with how many it holds.
Cut = Callable[[int, int], tuple[Any, int]]
# The relative gaps in the loss and in its gradient that rounding can explain.
_IN_FLOAT64, _AS_IT_IS = (1e-5, 1e-4), (1e-3, 5e-2)

SUM = (
    "is a sum over the samples, but a bare scalar counts as their mean, so its gradient shrinks "
    "with each further micro-batch or worker.\nReturn instep.Sum(loss)."
)
OTHER_COUNT = (
    "divides by another count than instep weighs it with, as with ignore_index or class weights. "
    "So the split changes what each sample counts for.\nReturn "
    "instep.Mean(loss, count), with the count that it divides by."
)
COUPLED = (
    "is no mean over samples: its value depends on which samples share a micro-batch. A "
    "contrastive or Dice loss does that, as do terms with different denominators.\nPass "
    "instep.GlobalLoss(forward, loss) as loss_fn: `forward` gives a row for each sample, and "
    "`loss` sees the whole batch's rows."
)
COUPLED_ROWS = (
    "gets rows from a `forward` in which a sample's row depends on the other samples.\nMove the "
    "part that mixes samples from `forward` into `loss`."
)


class Verdict(NamedTuple):
    #: The cause and the remedy, if the parts do not add up.
    fault: str | None = None
    #: Why it cannot be told.
    unknown: str | None = None
    gap: float = 0.0


class _Result(NamedTuple):
    value: torch.Tensor
    gradient: torch.Tensor
    #: None for a `Sum`.
    weight: float | None


class Splitter:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: Any,
        parameters: Sequence[torch.Tensor],
        device: torch.device,
    ) -> None:
        self._model, self._loss_fn, self._device = model, loss_fn, device
        self._parameters = [each for each in parameters if each.requires_grad]
        # The loss may use modules outside the model, such as a teacher.
        self._modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]

    def judge(self, cut: Cut, samples: int) -> Verdict:
        if any(isinstance(m, BatchNorm) and m.running_mean is None for m in self._model.modules()):
            return Verdict(
                unknown="its BatchNorm has no running statistics to stand in for a batch's"
            )
        try:
            with self._in_float64():
                return self._judge(cut, samples, torch.float64, _IN_FLOAT64)
        except Exception:  # Its own tensors may have another type.
            pass
        try:
            return self._judge(cut, samples, None, _AS_IT_IS)
        except Exception as error:
            return Verdict(unknown=f"it fails on a part of a batch ({error!r:.120})")

    def _judge(
        self, cut: Cut, samples: int, dtype: torch.dtype | None, limits: tuple[float, float]
    ) -> Verdict:
        middle = max(min(2, samples // 2), samples // 3)
        batches = [cut(0, samples), cut(0, middle), cut(middle, samples)]
        batches = [(nested.map_tensors(data, _as(dtype)), held) for data, held in batches]
        verdicts = []
        for constant in (
            False,
            True,
        ):  # The pattern misleads where samples run along the last axis.
            whole, first, second = (self._run(*batch, constant) for batch in batches)
            if not all(result.value.isfinite().all() for result in (whole, first, second)):
                if whole.value.isfinite().all() and not constant:
                    return Verdict(OTHER_COUNT, gap=1)  # A mean over nothing.
                verdicts.append(Verdict(unknown="its value is not finite without its noise"))
                continue
            verdict = self._compare(whole, first, second, limits)
            if not verdict.fault:
                return verdicts[0] if verdicts and not whole.gradient.any() else verdict
            # With other seeds, so that what draws or keeps state in Python shows.
            if _differ(self._run(*batches[0], constant, seed=1), whole, limits):
                return Verdict(
                    unknown="it gives another result each time, even with torch's noise fixed"
                )
            verdicts.append(verdict)
        return verdicts[0]

    def _compare(
        self, whole: _Result, first: _Result, second: _Result, limits: tuple[float, float]
    ) -> Verdict:
        if isinstance(self._loss_fn, GlobalLoss):
            gap = _gap(torch.cat([first.value, second.value]), whole.value)
            return Verdict(COUPLED_ROWS, gap=gap) if gap > 10 * limits[0] else Verdict()

        def mixed(a: float, b: float) -> _Result:
            value = a * first.value + b * second.value
            return _Result(value, a * first.gradient + b * second.gradient, None)

        counts = first.weight or 0, second.weight or 0
        stated = (1.0, 1.0) if whole.weight is None else [n / (sum(counts) or 1) for n in counts]
        if not _differ(mixed(*stated), whole, limits):
            return Verdict()
        gap = max(
            _gap(mixed(*stated).gradient, whole.gradient), _gap(mixed(*stated).value, whole.value)
        )
        if not _differ(mixed(1, 1), whole, limits):
            return Verdict(SUM, gap=gap)
        apart = first.gradient - second.gradient
        share = float(apart @ (whole.gradient - second.gradient) / (apart @ apart))
        is_a_mean = 0 <= share <= 1 and not _differ(mixed(share, 1 - share), whole, limits)
        return Verdict(OTHER_COUNT if is_a_mean else COUPLED, gap=gap)

    def _run(self, data: Any, samples: int, constant: bool, seed: int = 0) -> _Result:
        buffers = SavedBuffers([slot for kind in Buffers.of(self._model) for slot in kind])
        forked, carry.current = rng.ForkedRng(self._device), dict
        try:
            with forked, steady.running_statistics(self._modules), steady.FixedNoise(constant):
                forked.seed("verify", seed)
                return self._differentiate(nested.map_tensors(data, _copy), samples)
        finally:
            carry.current = None
            buffers.restore()
            for parameter in self._parameters:
                parameter.grad = None

    def _differentiate(self, data: Any, samples: int) -> _Result:
        if isinstance(self._loss_fn, GlobalLoss):
            rows = nested.tensors(self._loss_fn.forward(self._model, data))
            flat = [each.detach().double().reshape(samples, -1) for each in rows]
            return _Result(torch.cat(flat, dim=1).cpu(), torch.ones(1, device="cpu"), None)
        returned = self._loss_fn(self._model, data)
        values = as_values("loss_fn", returned, samples)
        loss, weight = values.get("loss") or values[means.SUMMED_LOSS]
        if weight and loss.requires_grad:
            loss.backward()
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        flat = [each.to_dense().flatten().to(CPU) for each in gradients]
        gradient = torch.cat(
            [(torch.view_as_real(g).flatten() if g.is_complex() else g).double() for g in flat]
        )
        value = (
            loss.detach().double().cpu()
            if weight
            else torch.zeros((), dtype=torch.float64, device="cpu")
        )
        return _Result(value, gradient, float(weight) if "loss" in values else None)

    @contextmanager
    def _in_float64(self) -> Iterator[None]:
        """Rounding then hides almost nothing. It raises for a model too large to double."""
        owned = [t for m in self._modules for t in (*m.parameters(False), *m.buffers(False))]
        tensors = {id(t): t for t in (*owned, *self._parameters) if t.dtype == torch.float32}
        if sum(tensor.numel() for tensor in tensors.values()) > 50_000_000:
            raise MemoryError
        places = [(m, *each) for m in self._modules for each in m.named_buffers(recurse=False)]
        before, default = [(t, t.data) for t in tensors.values()], torch.get_default_dtype()
        try:
            for tensor, data in before:
                tensor.grad, tensor.data = None, data.double()
            torch.set_default_dtype(torch.float64)
            yield
        finally:
            torch.set_default_dtype(default)
            for tensor, data in before:
                tensor.data = data
            for module, name, buffer in places:  # The pass may have put others there.
                setattr(module, name, buffer)


def _as(dtype: torch.dtype | None) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        is_single = isinstance(value, torch.Tensor) and value.dtype == torch.float32
        return value.to(dtype) if is_single and dtype else value

    return convert


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _gap(a: torch.Tensor, b: torch.Tensor) -> float:
    return float((a - b).norm() / torch.maximum(a.norm(), b.norm()).clamp(min=1e-9))


def _differ(a: _Result, b: _Result, limits: tuple[float, float]) -> bool:
    # A loss near 0 may be the small difference of large terms.
    scale = torch.maximum(a.value.norm(), b.value.norm()).clamp(min=0.1)
    return (
        bool((a.value - b.value).norm() / scale > limits[0])
        or _gap(a.gradient, b.gradient) > limits[1]
    )


def sliced(data: Any, samples: int, start: int, stop: int) -> Any:
    """Rows of a batch, each part of which must have a row for each sample or be a scalar."""
    if isinstance(data, torch.Tensor) and data.ndim:
        if len(data) != samples:
            raise ValueError("not all of the batch's tensors have a row for each sample")
        return data[start:stop]
    if isinstance(data, list):
        is_fields = all(
            isinstance(each, torch.Tensor) and each.shape[:1] == (samples,) for each in data
        )
        if len(data) == samples and not is_fields:
            return data[start:stop]
        return [sliced(each, samples, start, stop) for each in data]
    if (fields := nested.fields_of(data)) is not None:
        return nested.rebuilt(data, {k: sliced(v, samples, start, stop) for k, v in fields.items()})
    if hasattr(data, "to") and not isinstance(data, torch.Tensor | Mapping):
        raise ValueError(f"a {type(data).__name__} cannot be cut")
    return data
