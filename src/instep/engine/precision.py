"""Mixed precision, and fp16's loss scale."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from instep.errors import UsageError

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# The same schedule as torch's GradScaler.
_FIRST_SCALE = 2.0**16
_STEPS_TO_GROW = 2000


class Precision:
    """The scale follows the summed gradient, which is equal on all workers, so it is equal too."""

    def __init__(self, name: str, device: torch.device) -> None:
        if name not in _DTYPES:
            raise UsageError(f'precision must be "fp32", "bf16" or "fp16", not {name!r}.')
        self.name, self._device = name, device
        self.scale = _FIRST_SCALE if name == "fp16" else 1.0
        self._clean_steps = 0

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _DTYPES[self.name]
        return nullcontext() if dtype is None else torch.autocast(self._device.type, dtype)

    def update_scale(self, overflowed: bool, count_per_sample: float = 1) -> bool:
        """Adjust the scale after a pass. True if the scale may have caused an overflow.

        The gradient is summed over a sample's elements or tokens, which scales it further.
        """
        if self.name != "fp16":
            return False
        if overflowed:
            least = 2.0 ** -math.ceil(math.log2(max(1, count_per_sample)))
            was_scaled, self._clean_steps = self.scale > least, 0
            self.scale = max(least, self.scale / 2)
            if least * _FIRST_SCALE <= 1:  # Halving alone would skip dozens of steps.
                self.scale = min(self.scale, least * _FIRST_SCALE)
            return was_scaled
        self._clean_steps += 1
        if self._clean_steps == _STEPS_TO_GROW:
            self.scale, self._clean_steps = self.scale * 2, 0
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "clean_steps": self._clean_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self._clean_steps = state["scale"], state["clean_steps"]
