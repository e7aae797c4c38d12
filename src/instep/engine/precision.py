"""Mixed precision, and fp16's loss scale."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from instep.device import Readback, widest_float
from instep.errors import UsageError

Number = float | torch.Tensor
_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# The same schedule as torch's GradScaler.
_FIRST_SCALE = 2.0**16
_STEPS_TO_GROW = 2000


class Precision:
    """The scale follows the summed gradient, which is equal on all workers, so it is equal too.

    It is kept on the device and changed in place, so that neither the host nor a captured pass
    has to know it.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        if name not in _DTYPES:
            raise UsageError(f'precision must be "fp32", "bf16" or "fp16", not {name!r}.')
        self.name, self._device = name, device
        self._scale, self._clean_steps = self._number(1.0), self._number(0.0)
        self.scale = self._scale.fill_(_FIRST_SCALE) if name == "fp16" else 1.0

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _DTYPES[self.name]
        return nullcontext() if dtype is None else torch.autocast(self._device.type, dtype)

    def update_scale(
        self, loss: Number, gradient_is_finite: Number, count_per_sample: Number
    ) -> Readback | None:
        """Adjust the scale after a pass. Tells whether the scale may have caused an overflow.

        The gradient is summed over a sample's elements or tokens, which scales it further.
        """
        if self.name != "fp16":
            return None
        scale, clean = self._scale, self._clean_steps
        counts = self._number(loss).isfinite()
        overflowed = counts & (self._number(gradient_is_finite) == 0)
        least = torch.exp2(-self._number(count_per_sample).clamp(min=1).log2().ceil())
        was_scaled, halved = overflowed & (scale > least), torch.maximum(least, scale / 2)
        start = least * _FIRST_SCALE  # With a large count, halving would skip dozens of steps.
        lowered = torch.where(start <= 1, torch.minimum(halved, start), halved)
        grows = clean.add_(counts).masked_fill_(overflowed, 0) == _STEPS_TO_GROW
        clean.masked_fill_(grows, 0)
        scale.copy_(torch.where(overflowed, lowered, torch.where(grows, scale * 2, scale)))
        return Readback(was_scaled)

    def _number(self, value: Number) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value
        return torch.full((), value, dtype=widest_float(self._device), device=self._device)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": float(self._scale), "clean_steps": int(self._clean_steps)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scale.fill_(state["scale"])
        self._clean_steps.fill_(state["clean_steps"])
