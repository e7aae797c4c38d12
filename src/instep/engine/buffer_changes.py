"""Whether the micro-batches of a step all change a buffer alike, as spectral norm's do."""

from dataclasses import dataclass, field

import torch

from instep.errors import UsageError, name_some
from instep.tracebacks import current_line


@dataclass
class Changes:
    #: By a buffer's name, what the first micro-batch made of it, or None if it left it alone.
    first: dict[str, torch.Tensor | None] = field(default_factory=dict)
    unlike: set[str] = field(default_factory=set)

    def add(
        self, name: str, start: torch.Tensor, after: torch.Tensor | None, samples: float
    ) -> None:
        self._note(name, after)
        # Equal micro-batches change a count of samples alike, yet one process would add them all.
        is_number = after is not None and after.numel() == start.numel() == 1
        if after is not None and is_number and not after.is_complex():
            rise = after.item() - start.item()
            self.unlike |= {name} if rise > 1 and rise % samples == 0 else set()

    def _note(self, name: str, after: torch.Tensor | None) -> None:
        if name not in self.first:
            self.first[name] = None if after is None else after.to("cpu", copy=True)
        elif not _are_alike(self.first[name], after):
            self.unlike.add(name)

    def joined(self, later: "Changes") -> "Changes":
        for name, after in later.first.items():
            self._note(name, after)
        self.unlike |= later.unlike
        return self

    def refuse_if_unlike(self) -> None:
        if names := [name for name in self.first if name in self.unlike]:
            raise UsageError(
                f"What a forward pass does to the buffer {name_some(names)} depends on its "
                "micro-batch, so the step cannot tell what one process would have left there. Say "
                f'how to merge it, as in buffers={{"{names[0]}": "sum"}}, or "mean", "max", "min" '
                'or "first". Update a queue of samples in the loss of an instep.GlobalLoss, which '
                f"sees the whole batch. Found at {current_line()}."
            )


def _are_alike(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    # A GPU's kernels need not round alike twice.
    rounding = 1e-5 if a.is_floating_point() else 0
    return bool(torch.isclose(a, b.cpu(), rounding, rounding / 100, equal_nan=True).all())
