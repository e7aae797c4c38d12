"""The optimizers' and schedulers' settings as the script gives them, which a resume replaces."""

import copy
import inspect
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from instep.base.state import Restored, Snapshot
from instep.checkpoint.run_state import OnChange
from instep.errors import CheckpointError, UsageError

#: Under the name that `override` takes, each setting's place and value.
Settings = dict[str, dict[str, Any]]
# They choose a kernel, or a scheduler derives them from the rate.
_NOT_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
_NOT_SETTINGS |= {"base_lrs", "_last_lr", "verbose"}
_RATES = {"lr", "initial_lr", "max_lr", "min_lr"}
_UNKNOWN = "unknown"
_formulas: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
_first_seen: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Hyperparameters:
    """Make it before the checkpoint loads, and have it load after the optimizers and `state`."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        state: Mapping[str, Any],
        override: Collection[str],
        on_change: OnChange,
    ) -> None:
        self._optimizers, self._on_change = optimizers, on_change
        self._schedulers = {k: v for k, v in state.items() if _is_scheduler(v)}
        self._groups = [[_settings_of(g) for g in each.param_groups] for each in optimizers]
        self._fresh = {k: copy.deepcopy(v.state_dict()) for k, v in self._schedulers.items()}
        if self._schedulers:  # They have moved on, if a notebook makes its trainer again.
            self._groups = list(map(_first_seen.setdefault, optimizers, self._groups))
            self._fresh = {
                k: _first_seen.setdefault(self._schedulers[k], v) for k, v in self._fresh.items()
            }
        #: What the script gave when the run began, or when it last overrode a setting.
        self._in_force = self._as_given()
        self._override = set(override)
        if unknown := self._override - {"config", "data", "layers", "state", *self._in_force}:
            raise UsageError(
                f"override names {unknown.pop()!r}. It takes some of {', '.join(self._in_force)}, "
                "config, data, layers and state. A scheduler goes by its key in state."
            )

    def _as_given(self) -> Settings:
        found: Settings = {}
        for number, groups in enumerate(self._groups):
            for index, group in enumerate(groups):
                # A warm-up's first rate is 0 whatever the script's is.
                for name, value in (group | {"lr": _base_rate(group)}).items():
                    if name not in _RATES - {"lr"}:
                        found.setdefault(name, {})[f"{number}.{index}"] = _plain(value)
                    elif "max_lr" in group:  # OneCycleLR keeps its settings only here.
                        found.setdefault("lr", {})[f"{number}.{index}.{name}"] = _plain(value)
        for name, state in self._fresh.items():
            found[name] = _formula(self._schedulers[name]) | dict(_flattened(state, ""))
        return found

    def save(self, snapshot: Snapshot) -> None:
        snapshot.shared["hyperparameters"] = self._in_force

    def select(self, restored: Restored) -> None:
        for name, what, old, new in self._changes(self._recorded(restored)):
            if name not in self._override:
                raise CheckpointError(
                    f"{what[0].upper()}{what[1:]} is {new} in the script, but {old} in the run in "
                    f'{restored.run}. Pass override=["{name}"] to Trainer to go on with the '
                    f"script's value, or change it back to {old}."
                )

    def load(self, restored: Restored) -> None:
        given, recorded = self._in_force, self._recorded(restored)
        changes, self._in_force = list(self._changes(recorded)), dict(recorded)
        for name, *change in changes:
            self._in_force[name] = given[name]
            self._apply(name)
            self._on_change(*change)
        if changed := {name for name, *_ in changes if name == "lr" or name in self._fresh}:
            self._replay_schedules(recorded, changed)

    def _recorded(self, restored: Restored) -> Settings:
        """Without a record, whatever the user overrides counts as changed."""
        given = self._in_force
        unknown = {k: dict.fromkeys(given[k], _UNKNOWN) for k in self._override if k in given}
        return given | restored.shared.get("hyperparameters", unknown)

    def _changes(self, recorded: Settings) -> Iterator[tuple[str, str, Any, Any]]:
        """For each changed setting its name, what a message calls it, its old value and its new."""
        for name, settings in self._as_given().items():
            before = recorded[name]
            for key in [k for k in settings if k in before and before[k] != settings[k]][:1]:
                what = (
                    f"state[{name!r}]'s {key}" if name in self._fresh else f"the optimizer's {name}"
                )
                yield name, what, before[key], settings[key]

    def _apply(self, name: str) -> None:
        names = _RATES if name == "lr" else {name}
        for optimizer, groups in zip(self._optimizers, self._groups, strict=True):
            for live, given in zip(optimizer.param_groups, groups, strict=False):
                live.update({key: copy.deepcopy(given[key]) for key in names if key in given})

    def _replay_schedules(self, recorded: Settings, names: set[str]) -> None:
        """Put each schedule where it would be, had the run begun with the script's settings."""
        stepped = {k: v for k, v in self._schedulers.items() if isinstance(v, LRScheduler)}
        stepped = {k: v for k, v in stepped.items() if not isinstance(v, ReduceLROnPlateau)}
        # A replay begins from the first rate, and so would undo what a plateau has taken off.
        stepped = stepped if names & {"lr", *stepped} else {}
        if stepped:
            self._apply("lr")
            self._in_force |= {k: v for k, v in self._as_given().items() if k in ("lr", *stepped)}
        for name, scheduler in self._schedulers.items():
            saved, fresh = scheduler.state_dict(), copy.deepcopy(self._fresh[name])
            if name not in stepped:  # It follows a metric or is told the time, so it has no replay.
                changed = {k: v for k, v in fresh.items() if _is_changed(k, v, recorded[name])}
                scheduler.load_state_dict(saved | changed)
                continue
            steps = _steps_taken(saved) - _steps_taken(fresh)
            scheduler.load_state_dict(fresh)
            with warnings.catch_warnings(action="ignore"):  # Of a step before the optimizer's.
                for _ in range(steps):
                    scheduler.step()


def _formula(scheduler: Any) -> dict[str, Any]:
    """Its class, and the counts that a `LambdaLR`'s function refers to. It may have state, so
    it is not called."""
    if scheduler not in _formulas:
        function = scheduler.lr_lambdas[0] if isinstance(scheduler, LambdaLR) else None
        held = dict(function.keywords) if isinstance(function, partial) else {}
        with suppress(TypeError, ValueError):  # It is no plain function, or not yet complete.
            found = inspect.getclosurevars(function)  # type: ignore[arg-type]
            held = {**found.globals, **found.nonlocals}
        counts = {name: value for name, value in held.items() if type(value) is int}
        _formulas[scheduler] = counts | {"class": type(scheduler).__name__}
    return _formulas[scheduler]


def _is_changed(key: str, fresh: Any, recorded: dict[str, Any]) -> bool:
    """Progress begins alike in every attempt, so what begins otherwise now is a setting."""
    return any(
        recorded.get(path) != value
        # Without a record, progress is told by how counters and best values begin.
        and not (recorded.get(path) == _UNKNOWN and value in (None, 0, -1, math.inf, -math.inf))
        for path, value in _flattened(fresh, key)
    )


def _is_scheduler(value: Any) -> bool:
    return isinstance(getattr(value, "optimizer", None), Optimizer) and hasattr(value, "state_dict")


def _steps_taken(state: dict[str, Any]) -> int:
    return state["last_epoch"] if "last_epoch" in state else _steps_taken(state["_schedulers"][0])


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({k: v for k, v in group.items() if k not in _NOT_SETTINGS})


def _base_rate(group: dict[str, Any]) -> Any:
    return next((group[key] for key in ("max_lr", "initial_lr", "lr") if key in group), None)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist") and (not isinstance(value, torch.Tensor) or value.numel() == 1):
        return value.tolist()
    return value if isinstance(value, int | float | str | None) else None


def _flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    nested = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if type(value) is not dict and not nested:
        # A scheduler's milestones are a Counter.
        yield path.lstrip("._"), _plain(sorted(value) if isinstance(value, Mapping) else value)
        return
    for key, item in enumerate(value) if nested else value.items():
        if key not in _NOT_SETTINGS:
            yield from _flattened(item, f"{path}.{key}")
