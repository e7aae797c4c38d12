"""A model's buffers, and the rules by which the micro-batches' changes to them are merged.

Every micro-batch starts from the step's first buffers. The normalisation layers' running
statistics then change by the mean of the micro-batches' changes, weighed by samples. Any other
buffer must be changed alike by all micro-batches, unless `buffers=` gives a rule for it. Buffers
outside the state dict are caches, and are left alone.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import nn

from instep import internals
from instep.base.means import widened
from instep.errors import UsageError
from instep.tensors.weights import COMPILED, plain_name

#: A rule for each glob of buffers' names. The first that matches counts.
Rules = Mapping[str, str]
_RULES = ("sum", "mean", "max", "min", "first")


class Slot(NamedTuple):
    """A buffer by its place, because a forward pass may replace the tensor that is there."""

    module: nn.Module
    name: str
    path: str
    #: The user's rule, if any.
    rule: str | None = None

    def get(self) -> torch.Tensor:
        return getattr(self.module, self.name)

    def put(self, value: torch.Tensor) -> None:
        buffer = self.get()
        if buffer.shape != value.shape or buffer.dtype != value.dtype or buffer.requires_grad:
            setattr(self.module, self.name, value.to(buffer.device, copy=True))
        # On a GPU, asking first would wait for the device.
        elif not buffer.is_cpu or not torch.equal(buffer, value):
            buffer.data.copy_(value)


class Buffers(NamedTuple):
    statistics: list[Slot]
    #: The normalisation layers' batch counts: "other" buffers, but known ahead to change.
    counters: list[Slot]
    #: Sums of floats, and means, by the user's rules.
    added: list[Slot]
    others: list[Slot]

    @classmethod
    def of(cls, model: nn.Module, rules: Rules | None = None) -> "Buffers":
        found, rules = cls([], [], [], []), rules or {}
        for prefix, module in model.named_modules():
            normalises = isinstance(module, internals.NormBase)
            persistent = internals.persistent_buffers(module)
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                path = plain_name(f"{prefix}.{name}").lstrip(".")
                rule = next((rules[glob] for glob in rules if _matches(path, glob)), None)
                kind = found.others
                if rule == "mean" or (rule == "sum" and buffer.is_floating_point()):
                    kind = found.added
                elif not rule and normalises and name in ("running_mean", "running_var"):
                    kind = found.statistics
                elif not rule and normalises and name == "num_batches_tracked":
                    kind = found.counters
                if rule or name in persistent:
                    kind.append(Slot(module, name, path, rule))
        return found


def _matches(path: str, glob: str) -> bool:
    # With the dot, "*.counts" also finds a buffer of the model itself.
    return fnmatchcase(path, glob) or fnmatchcase(f".{path}", glob)


def check_rules(model: nn.Module, rules: Any) -> None:
    if not isinstance(rules, Mapping):
        raise UsageError('buffers must be a dict from globs to rules, as {"*.counts": "sum"}.')
    paths = [plain_name(name) for name, _ in model.named_buffers(remove_duplicate=False)]
    for glob, rule in rules.items():
        if rule not in _RULES:
            raise UsageError(f"buffers[{glob!r}] is {rule!r}. Choose from {', '.join(_RULES)}.")
        if not any(_matches(path, str(glob)) for path in paths):
            raise UsageError(
                f"buffers[{glob!r}] matches none of the model's buffers: {paths[:12]}. A name "
                "is as in model.named_buffers(), and * stands for any part of it."
            )


def merged(
    rule: str | None, start: torch.Tensor, values: Sequence[torch.Tensor], shares: Sequence[float]
) -> torch.Tensor:
    """One value from several that each began as `start`."""
    values = [value.to(start.device) for value in values]
    if rule in ("max", "min"):
        return reduce(torch.maximum if rule == "max" else torch.minimum, values)
    if rule == "sum":
        return start + sum(value - start for value in values)
    if rule == "mean":
        pairs = zip(values, shares, strict=True)
        return like_buffer(
            start, start + sum(widened(value - start) * share for value, share in pairs)
        )
    return values[0]


def like_buffer(buffer: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return (values if buffer.is_floating_point() else values.round()).to(buffer.dtype)


def _numbers_of(module: nn.Module) -> dict[str, Any]:
    found = vars(module).items()
    return {k: v for k, v in found if type(v) in (int, float, bool) and k != "training"}


def _flags_of(module: nn.Module) -> dict[str, bool]:
    """That an attribute is there, and is not None, may be a flag too."""
    found = vars(module).items()
    return {k: v is not False for k, v in found if v is not None and k != "training"}


def has_numbers(module: nn.Module) -> bool:
    return bool(_numbers_of(module))


class SavedNumbers:
    """Modules' plain attributes, such as a count of calls or the length of a saved cache."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # A number may describe a tensor that is not put back with it.
        plain = filter(internals.is_all_in_state_dict, modules)
        self._saved = [(each, _numbers_of(each), _flags_of(each)) for each in plain]

    def restore(self) -> None:
        for module, numbers, flags in self._saved:
            # A flag may stand for anything that was done once. Only beside a buffer is that undone.
            if internals.persistent_buffers(module) or _flags_of(module) == flags:
                vars(module).update(numbers)

    def has_changed(self) -> bool:
        return any(_numbers_of(module) != numbers for module, numbers, _ in self._saved)


class SavedBuffers:
    """The numbers of `modules` go back with them, since one may say that a buffer is filled."""

    def __init__(self, slots: Sequence[Slot], modules: Iterable[nn.Module] = ()) -> None:
        self.slots, self.numbers = slots, SavedNumbers(modules)
        self.values = [slot.get().detach().clone() for slot in slots]

    @classmethod
    def of(cls, model: nn.Module) -> "SavedBuffers":
        return cls([slot for kind in Buffers.of(model) for slot in kind], model.modules())

    def __iter__(self) -> Iterator[tuple[Slot, torch.Tensor]]:
        return zip(self.slots, self.values, strict=True)

    def restore(self) -> None:
        for slot, value in self:
            slot.put(value)
        self.numbers.restore()


def together(model: nn.Module, others: Mapping[str, nn.Module]) -> nn.Module:
    """One module under which the model's parts have their own names, and `others` their keys."""
    if not others:
        return model
    # A level of this name is left out of every name, as `torch.compile` adds it too.
    named = {COMPILED: model} | {key.replace(".", "_"): each for key, each in others.items()}
    return _Named(named)


class _Named(nn.Module):
    """Unlike a `ModuleDict`, it takes names such as "training" and "keys"."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._modules.update(modules)
