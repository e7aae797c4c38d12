"""BatchNorm's running statistics as one process has them: moved once for each micro-batch."""

from typing import Any

import torch
from torch import nn

_KINDS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def batch_norms(model: nn.Module) -> list[Any]:
    return [
        each
        for each in model.modules()
        if (isinstance(each, _KINDS) or "BatchNorm" in type(each).__name__)
        and getattr(each, "num_batches_tracked", None) is not None
    ]


class RunningStatistics:
    """Each micro-batch starts from the step's first values. Its move is linear in those."""

    def __init__(self, layers: list[Any]) -> None:
        self._moving = [each for each in layers if each.training]
        if self._moving:
            self._start = self._read()

    def take(self) -> Any:
        """What they are now, after which they are as the step began."""
        if not self._moving:
            return None
        found = self._read()
        self._write(*self._start)
        return found

    def apply(self, taken: Any) -> None:
        if taken is None:
            return
        (start, counted), (now, count), (moved, then) = self._start, self._read(), taken
        calls = then - counted
        momenta = start.new_tensor(
            [each.momentum or 0 for each in self._moving], dtype=torch.float64
        )
        is_plain_mean = calls.new_tensor([each.momentum is None for each in self._moving]).bool()
        decay, total = (1 - momenta) ** calls, (count + calls).clamp(min=1).double()
        weights = torch.stack(
            [
                torch.where(is_plain_mean, count / total, decay),
                torch.where(is_plain_mean, then / total, 1),
                torch.where(is_plain_mean, counted / total, decay),
            ]
        )
        sizes = calls.new_tensor([2 * each.num_features for each in self._moving])
        of_now, of_moved, of_start = weights.repeat_interleave(sizes, 1, output_size=len(now))
        merged = of_now * now + (of_moved * moved - of_start * start)
        was_called = (calls > 0).repeat_interleave(sizes, output_size=len(now))
        self._write(torch.where(was_called, merged, now), count + calls)

    def _buffers(self) -> list[torch.Tensor]:
        return [buffer for each in self._moving for buffer in (each.running_mean, each.running_var)]

    def _read(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.cat(self._buffers()), torch.stack(
            [m.num_batches_tracked for m in self._moving]
        )

    def _write(self, values: torch.Tensor, counts: torch.Tensor) -> None:
        buffers = self._buffers()
        for buffer, value in zip(buffers, values.split(list(map(len, buffers))), strict=True):
            buffer.copy_(value)
        for layer, count in zip(self._moving, counts, strict=True):
            layer.num_batches_tracked.copy_(count)
