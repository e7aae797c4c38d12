"""Mixed precision, and fp16's loss scale."""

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

    def update_scale(self, overflowed: bool) -> bool:
        """Adjust the scale after a pass. True if the scale may have caused an overflow."""
        if self.name != "fp16":
            return False
        if overflowed:
            was_scaled = self.scale > 1
            self.scale, self._clean_steps = max(1.0, self.scale / 2), 0
            return was_scaled
        self._clean_steps += 1
        if self._clean_steps == _STEPS_TO_GROW:
            self.scale, self._clean_steps = self.scale * 2, 0
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "clean_steps": self._clean_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self._clean_steps = state["scale"], state["clean_steps"]
