"""What the script keeps outside `state`, and a resume would forget: schedulers and averages."""

import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.swa_utils import AveragedModel

from instep import internals
from instep.checkpoint.run_state import state_of
from instep.errors import UsageError
from instep.tensors import checksums
from instep.tensors.weights import parameters_of
from instep.tracebacks import current_line, is_users

_DEEPEST, _MOST_OBJECTS = 4, 4096
_CLOSED = (nn.Module, Optimizer, torch.Tensor, ModuleType, FunctionType, type)
# An average often begins as a copy, so it is looked for after the last two of these steps.
_WATCHED_STEPS = 4
# With fewer elements, another tensor might move towards a parameter by chance.
_FEWEST, _MOST = 16, 1024
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class Schedulers:
    """Make it once the checkpoint has loaded. It is local."""

    def __init__(self, optimizers: Sequence[Optimizer], state: Mapping[str, Any]) -> None:
        self._optimizers, self._state = optimizers, state
        self._first_rates = list(map(_rates, optimizers))
        #: The script's, each with its place when the training began.
        self._began_at = {each: getattr(each, "last_epoch", 0) for each in self._of_script()}

    def check(self) -> None:
        """Refuse a checkpoint that would lack a scheduler which has been stepped."""
        self._began_at = dict.fromkeys(self._of_script(), 0) | self._began_at
        kept = self._among(each for value in self._state.values() for each in _reachable(value))
        # An exponential decay needs only the rate, which the optimizer holds.
        lost = [
            type(each).__name__
            for each, began_at in self._began_at.items()
            if each not in kept and getattr(each, "last_epoch", 0) != began_at
            if type(each) is not lr_scheduler.ExponentialLR
        ]
        seen = {each.optimizer for each in (*kept, *self._began_at)}
        for optimizer, rates in zip(self._optimizers, self._first_rates, strict=True):
            is_hidden = internals.has_scheduler(optimizer) and optimizer not in seen
            lost += ["scheduler"] * (is_hidden and _rates(optimizer) != rates)
        if lost:
            raise UsageError(
                f"The {lost[0]} that sets the rate is not in `state`, so a resume would start it "
                'again. Make it before the Trainer, and pass state={"scheduler": scheduler}. '
                f"Found at {current_line()}."
            )

    def _of_script(self) -> list[Any]:
        """Only a variable shows a `ReduceLROnPlateau`, which leaves the optimizer no mark."""
        return self._among(_near_variables())

    def _among(self, values: Iterable[Any]) -> list[Any]:
        found = (each for each in values if issubclass(type(each), lr_scheduler.LRScheduler))
        return [each for each in found if each.optimizer in self._optimizers]


class MovingAverages:
    """Follows one small parameter through the first steps. It is local.

    At each step an average moves a part of the way straight to the parameter. A copy of the
    weights, which a script may need only for a moment, does not, and nor does another model.
    """

    def __init__(self, optimizers: Sequence[Optimizer], saved: Sequence[Any]) -> None:
        trained = (p for p in parameters_of(optimizers) if p.requires_grad and _is_readable(p))
        # Beside a parameter that begins at 0, its own updates would look like averages.
        by_size = sorted((p for p in trained if p.numel() >= _FEWEST), key=torch.numel)
        self._followed, self._saved = list(islice(filter(torch.all, by_size), 1)), saved
        self._shape = self._followed and self._followed[0].shape
        self._values = self._like_it(self._followed)
        #: All values of its shape that are accounted for.
        self._known = list(self._values)
        self._earlier: dict[tuple[str, int], torch.Tensor] = {}
        found = (each for each in _near_variables() if issubclass(type(each), AveragedModel))
        #: torch's own count their updates, however rare those are.
        self._counts = {each: int(each.n_averaged) for each in found}

    def check_counts(self) -> None:
        held = (each for value in self._saved for each in _reachable(value))
        saved = {m for each in held if issubclass(type(each), nn.Module) for m in each.modules()}
        for each, first in self._counts.items():
            if each.module not in saved and int(each.n_averaged) != first:
                _refuse(next((name for name, value in _variables() if value is each), "average"))

    def after_step(self) -> None:
        if not self._followed:
            return
        self._values += self._like_it(self._followed)
        self._known += self._values[-1:] + self._like_it([*self._saved, *map(_state, self._saved)])
        if (steps := len(self._values) - 1) < _WATCHED_STEPS - 1:
            return
        found = {
            (name, place): each
            for name, variable in _variables()
            for place, each in enumerate(self._like_it([variable]))
            if self._is_new(each)
        }
        if steps < _WATCHED_STEPS and found:
            self._earlier = found
            return
        self._followed = []
        for key in (key for key in found if key in self._earlier):
            if any(_is_towards(self._earlier[key], found[key], each) for each in self._values[-2:]):
                _refuse(key[0])

    def _is_new(self, tensor: torch.Tensor) -> bool:
        """It is not saved, and no copy of the weights or a second model that trains alike."""
        step = (self._values[-1] - self._values[-2]).norm()
        is_a_twin = any((tensor - each).norm() <= step / 10 for each in self._values[2:])
        return not is_a_twin and not any(tensor.equal(k.to(tensor.dtype)) for k in self._known)

    def _like_it(self, holders: Iterable[Any]) -> list[torch.Tensor]:
        """The first values of the tensors in them that have the followed parameter's shape."""
        found: list[Any] = []
        for holder in holders:
            for each in islice(_reachable(holder), _MOST_OBJECTS):
                is_module = issubclass(type(each), nn.Module)
                found += _tensors_of(each) if is_module else [each]
        alike = (each for each in filter(_is_readable, found) if each.shape == self._shape)
        return [each.detach().flatten()[:_MOST].to("cpu", copy=True) for each in alike]


def _is_towards(old: torch.Tensor, new: torch.Tensor, goal: torch.Tensor) -> bool:
    """Whether `new` is `old`, moved a part of the way straight to `goal`."""
    move, way = new.double() - old, goal.double() - old
    share = move @ way / (way @ way)
    return bool(0 < share < 0.95 and (move - share * way).norm() < move.norm() / 20)


def _state(value: Any) -> Any:
    return None if isinstance(value, nn.Module) else state_of(value)


def _tensors_of(module: nn.Module) -> list[Any]:
    return [*module.parameters(), *module.buffers(), *_reachable(vars(module), 2)]


def _refuse(name: str) -> NoReturn:
    raise UsageError(
        f"`{name}` holds a moving average of the weights and is not in `state`, so a resume would "
        f'start it again. Make it before the Trainer, and pass state={{"{name}": {name}}}. That '
        "takes a dict, or an object with state_dict() and load_state_dict()."
    )


def _is_readable(value: Any) -> bool:
    is_plain = checksums.is_plain(value) and not (value.is_meta or value.is_nested)
    return is_plain and value.dtype in _FLOATS


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def _variables() -> list[tuple[str, Any]]:
    stack = traceback.walk_stack(sys._getframe())
    frames = [frame for frame, _ in stack if is_users(frame.f_code.co_filename)]
    return [each for frame in frames for each in (frame.f_globals | frame.f_locals).items()]


def _near_variables() -> Iterator[Any]:
    return (each for _, value in _variables() for each in _reachable(value, 1))


def _reachable(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """It asks an object nothing, since a proxy may then do anything."""
    yield value
    kind = type(value)
    if not depth or issubclass(kind, _CLOSED) or str(kind.__module__).startswith("instep."):
        return
    inner: Any = value if issubclass(kind, dict | list | tuple) else ()
    with suppress(AttributeError):
        inner = inner or object.__getattribute__(value, "__dict__")
    for item in list(islice(inner.values() if isinstance(inner, dict) else inner, _MOST_OBJECTS)):
        yield from _reachable(item, depth - 1)
