"""What a micro-batch does besides its gradient: to counters, lists and running statistics.

The worker that runs it records that and undoes it. Every worker then applies all micro-batches'
effects in order, and so has the state that one process would have.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch

import instep
from instep.adapters.attributes import Path, Snapshot, appended, equal, locate, written_keys
from instep.adapters.batch_norm import RunningStatistics, batch_norms

#: Runs a micro-batch. Returns its loss, or None, and whatever else the framework needs.
Run = Callable[[], tuple[Any, Any]]
_FAR, _MOST_NAMED_KEYS = 1000, 32


@dataclass
class Outcome:
    result: Any
    #: Each path with its rule, the value before, and the value after or the items appended.
    changes: list[list[Any]]
    statistics: Any
    #: Each worker adds its own, once it has all outcomes of the step.
    start: "Start | None" = None


@dataclass
class Start:
    """What a step's micro-batches began from. An evaluation may come in the middle of a step."""

    statistics: RunningStatistics
    #: The paths that one of them has set.
    paths: set[Path] = field(default_factory=set)


class Effects:
    """`rules` has those that are known: "sum", "append" or "own", for a path or its beginning."""

    def __init__(
        self,
        world: instep.World,
        watched: Mapping[str, Any],
        model: torch.nn.Module,
        rules: Mapping[Path, str],
    ) -> None:
        self._world, self._rules = world, dict(rules)
        self._layers = batch_norms(model)
        self.roots = {name: vars(each) for name, each in watched.items()}
        self._classes = {name: type(each) for name, each in watched.items()}
        saved = model.state_dict().keys()
        for name, module in model.named_modules():
            own = [key for key, _ in module.named_buffers(recurse=False)]
            if any(f"{name}.{key}" in saved for key in own) and module not in self._layers:
                self.roots[name] = vars(module)["_buffers"]
                self._rules |= {(name, key): "own" for key in own if f"{name}.{key}" not in saved}

    def begin(self) -> Start:
        """Call it before a step's micro-batches."""
        self._statistics = RunningStatistics(self._layers)
        return Start(self._statistics)

    def record(self, run: Run) -> Outcome:
        start = Snapshot(self.roots)
        _, result = run()
        found = [
            (path, before, after)
            for path, before, after in start.changes()
            if self._rule(path) != "own" and not (after and _is_machinery(path, after.value))
        ]
        changes = [self._describe(*each) for each in found]
        start.restore(found)
        return Outcome(result, changes, self._statistics.take())

    def _rule(self, path: Path) -> str | None:
        prefixes = (path[:length] for length in range(len(path), 0, -1))
        return next(filter(None, map(self._rules.get, prefixes)), None)

    def _describe(self, path: Path, before: Any, after: Any) -> list[Any]:
        old = before and before.content
        if after is None:
            return [path, "remove", None, None]
        if isinstance(after.value, dict) and after.content is not None:
            return [path, "union", None, written_keys(before, after)]
        if isinstance(after.value, dict):
            (empty := copy.copy(after.value)).clear()
            return [path, "dict", None, empty]
        if isinstance(after.value, set) and after.content >= (old or set()):
            return [path, "union", None, after.content]
        if type(after.value) is list and (items := appended(before, after)) is not None:
            return [path, "append", None, items]
        if before is None and len(path) == 2:  # A count may begin in the class's body.
            inherited = getattr(self._classes.get(path[0]), path[1], None)
            old = inherited if _is_number(inherited) else None
        return [path, None, old, after.content]

    def needs_a_trial(self, outcome: Outcome) -> bool:
        return any(rule != "dict" and not self._rule(path) for path, rule, _, _ in outcome.changes)

    def complete(self, outcome: Outcome, run: Run) -> Outcome:
        """Give each change its rule. One that is new is found by running the micro-batch again."""
        if self.needs_a_trial(outcome):
            self._find_rules(outcome, run)
        for change in outcome.changes:
            known = self._rule(change[0])
            change[1] = (
                known
                if change[1] is None or (change[1], known) == ("append", "last")
                else change[1]
            )
            if change[1] in ("append", "union", "dict", "remove") and change[2] is not None:
                raise _refusal("is sometimes appended to and sometimes replaced", change[0])
        return outcome

    def _find_rules(self, outcome: Outcome, run: Run) -> None:
        new = [each for each in outcome.changes if each[1] != "dict" and not self._rule(each[0])]
        paths = [path for path, _, _, _ in new]
        start, generators = Snapshot(self.roots), self._world.generator_state()

        def again(values: Mapping[Path, Any]) -> tuple[Any, dict[Path, Any]]:
            self._world.set_generator_state(generators)
            for path, value in values.items():
                locate(self.roots, path[:-1])[path[-1]] = copy.deepcopy(value)
            loss = run()[0]
            self._statistics.take()
            held = Snapshot(self.roots, earlier=start.held).held
            return loss, {path: held[path].content for path in paths if path in held}

        try:
            first_loss, once = again({})
            second_loss, twice = again({})
            _require_unread(first_loss, [second_loss], paths)
            numbers = {path: value for path, value in once.items() if _is_number(value)}
            far = {path: _FAR * (1 + abs(value)) for path, value in numbers.items()}
            starts = [{p: numbers[p] + sign * far[p] for p in numbers} for sign in (1, -1)]
            ends, moving, losses = starts, [], []
            with suppress(Exception):  # Such values may be nonsense to the script.
                ends = [again(each)[1] for each in starts] if numbers else starts
                # One that keeps any value is a constant, which the loss may read.
                pairs = list(zip(starts, ends, strict=True))
                moving = [p for p in numbers if not all(equal(s[p], e.get(p)) for s, e in pairs)]
                losses = [again(numbers | {p: s[p] for p in moving})[0] for s in starts if moving]
            _require_unread(first_loss, losses, moving)
        finally:
            start.restore()
            self._world.set_generator_state(generators)
        for path, rule, _, _ in new:
            if rule is None and path in numbers:
                moved = (*(each[path] for each in starts), *(each.get(path) for each in ends))
                rule = _rule_of_a_number(once[path], twice.get(path), *moved)
            elif rule in (None, "append") and path in once and equal(once[path], twice.get(path)):
                rule = "last"
            elif rule == "union" and not equal(once.get(path), twice.get(path)):
                rule = None
            if rule is None:
                raise _refusal("follows from its earlier value in a way that is no sum", path)
            self._rules[path] = rule
            # Keys such as samples' ids never come again, and would each need a trial.
            if len(path) > 2 and len(locate(self.roots, path[:-1], ())) > _MOST_NAMED_KEYS:
                self._rules[path[:-1]] = rule

    def apply(self, outcome: Outcome) -> Any:
        """Returns the micro-batch's result."""
        assert outcome.start is not None
        outcome.start.statistics.apply(outcome.statistics)
        for path, rule, old, new in outcome.changes:
            container, key = locate(self.roots, path[:-1]), path[-1]
            now = locate(container, (key,))
            if rule == "remove":
                container.pop(key, None)
            elif (
                now is None
                or rule == "last"
                or (rule == "first" and path not in outcome.start.paths)
            ):
                container[key] = _ordinary(new)
            elif rule == "append":
                now.extend(new)
            elif rule == "union":
                now.update(new)
            elif rule == "sum":
                container[key] = _ordinary(now + (new if old is None else new - old))
            elif rule in ("max", "min"):
                library = torch if isinstance(now, torch.Tensor) else np
                choose = (
                    getattr(library, f"{rule}imum") if hasattr(now, "shape") else _CHOICES[rule]
                )
                container[key] = _ordinary(choose(now, new))
            outcome.start.paths.add(path)
        return outcome.result


_CHOICES = {"max": max, "min": min}


def _require_unread(loss: Any, with_other_values: list[Any], paths: list[Path]) -> None:
    others = () if loss is None else with_other_values
    if not all(each is not None and torch.allclose(loss, each, 1e-5, 0, True) for each in others):
        raise _refusal("changes with each micro-batch, and the loss reads it", *paths)


def _ordinary(new: Any) -> Any:
    """A tensor that inference mode has made could not be changed in place afterwards."""
    if isinstance(new, torch.Tensor) and new.is_inference():
        with torch.inference_mode(False):
            return new.clone()
    return new


def _is_machinery(path: Path, content: Any) -> bool:
    """A library's private list of objects, such as its hooks, is each worker's own."""
    is_private_list = str(path[1]).startswith("_") and isinstance(content, list)
    return is_private_list and any(
        hasattr(each, "__dict__") and not hasattr(each, "shape") and not isinstance(each, Mapping)
        for each in content[-1:]
    )


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return "int" in str(value.dtype) or "float" in str(value.dtype)
    return isinstance(value, Real) and not isinstance(value, bool)


def _rule_of_a_number(once: Any, twice: Any, high: Any, low: Any, *ends: Any) -> str | None:
    """From its values after one run and two, and after a run from far above and from far below."""
    if not all(_is_number(each) and np.shape(each) == np.shape(once) for each in (twice, *ends)):
        return None
    kept = equal(ends[0], high), equal(ends[1], low)
    if equal(once, twice) and any(kept):
        return "first" if all(kept) else "max" if kept[0] else "min"
    slope = torch.as_tensor((ends[0] - ends[1]) / (high - low))
    return "sum" if (abs(slope - 1) < 1e-5).all() else "last" if (abs(slope) < 1e-2).all() else None


def _refusal(cause: str, *paths: Path) -> instep.UsageError:
    name = " or ".join(f"{a}.{b}" + "".join(f"[{key!r}]" for key in keys) for a, b, *keys in paths)
    return instep.UsageError(
        f"{name} {cause}. The micro-batches of a step run at the same time, so none can see what "
        "an earlier one did. Change it once a step, in a callback or a hook, or append the values "
        "to a list and combine them there."
    )
