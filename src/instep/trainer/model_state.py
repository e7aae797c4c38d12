"""The part of a checkpoint that has the weights and the optimizers' state."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch.optim import Optimizer

from instep.base.state import Restored, Snapshot
from instep.checkpoint import encoding
from instep.checkpoint.run_state import cut_optimizer_state, load_state_dict
from instep.engine.engine import Engine
from instep.errors import CheckpointError, NonFiniteError, UsageError
from instep.parallel.replica import refuse_another_order
from instep.tensors import checksums, pretrained, shards, weights


class ModelState:
    """Parameters go by their number: the model's in its order, and then the "loose" ones."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._model, self._replica = engine, engine.model, engine.parts.replica
        self._optimizers, self._parameters = self._replica.optimizers, self._replica.parameters
        self._trained_at_first = [parameter.requires_grad for parameter in self._parameters]
        every = self._model.named_parameters(remove_duplicate=False)
        self._by_name = {weights.plain_name(name): each for name, each in every}
        self._names: list[str | None] = [
            weights.plain_name(name) for name, _ in self._model.named_parameters()
        ]
        named: dict[Any, str] = {
            each: name for name, each in engine.parts.modules.named_parameters()
        }
        self._names += [f"{named[p]} outside" if p in named else None for p in self._replica.loose]
        self._first_loose = checksums.of_tensors(p for p in self._replica.loose if p not in named)
        self._first_buffers = self._buffer_checksums()
        self._trained: set[str] = set()
        #: The checkpoint was written by other replicas than this job's.
        self.has_other_replicas = False

    @cached_property
    def _recipes(self) -> dict[str, Any]:
        """For `instep export` to a folder, which no checkpoint must fail for."""
        try:
            return pretrained.recipes(self._model)
        except Exception as error:
            return {"whole": f"it could not be described ({error!r})"}

    def trained(self) -> list[str]:
        """The keys of the state dict that the run may have changed: also buffers that did."""
        now = {each for each in weights.parameters_of(self._optimizers) if each.requires_grad}
        ever, buffers = now | self._engine.parts.optimizers.ever_trained, self._buffer_checksums()
        self._trained |= {name for name, each in self._by_name.items() if each in ever}
        self._trained |= {k for k in buffers if buffers[k] != self._first_buffers.get(k)}
        return sorted(self._trained)

    def _buffer_checksums(self) -> dict[str, int]:
        buffers = dict(self._model.named_buffers(remove_duplicate=False))
        sums = checksums.of_tensors(buffers.values())
        return dict(zip(map(weights.plain_name, buffers), sums, strict=True))

    def save(self, snapshot: Snapshot) -> None:
        """Replicas share their average, and each saves its own weights too."""
        parts, groups = self._engine.parts, [self._numbers_in(each) for each in self._optimizers]
        parts.strategy.deferred.catch_up()  # It may undo a skipped update's counts.
        # By number, since an optimizer filled from a `set` has another order on each worker.
        ordered = [[sorted(group) for group in each] for each in groups]
        each = zip(self._optimizers, groups, ordered, strict=True)
        states = [_reordered(optimizer.state_dict(), *orders) for optimizer, *orders in each]
        parts.save_replica(snapshot, self._live_weights() | {"optimizers": states})
        with self._engine.averaged("checkpoint"):
            if parts.strategy.replicas == 1:
                snapshot.shared |= self._live_weights()
                snapshot.alike |= {"model", "optimizers"}
            elif snapshot.keeps_shared:  # A copy, since the model is about to change back.
                snapshot.shared |= self._replica.weights(copy=True)
            self._refuse_nonfinite(snapshot.keeps_shared)
        snapshot.shared["optimizers"] = states
        was = zip(self._parameters, self._trained_at_first, strict=True)
        changed = {
            n: p.requires_grad for n, (p, first) in enumerate(was) if p.requires_grad != first
        }
        snapshot.shared["thawing"] = {"changed": changed, "groups": ordered, "names": self._names}
        snapshot.shared |= {"trained": self.trained(), "first_loose": self._first_loose}
        if self._recipes:
            snapshot.shared["pretrained"] = self._recipes

    def _live_weights(self) -> dict[str, Any]:
        loose = [parameter.detach() for parameter in self._replica.loose]
        return {"model": weights.live_state_dict(self._model), "loose": loose}

    def _refuse_nonfinite(self, keeps_shared: bool) -> None:
        for name, parameter in self._model.named_parameters():
            is_mine = keeps_shared or shards.is_shard(parameter)
            if (
                is_mine
                and parameter.requires_grad
                and not _is_finite(shards.local(parameter).detach())
            ):
                raise NonFiniteError(
                    f"The weights of {name} are NaN or infinite, so no checkpoint was written; "
                    "the earlier ones stand. Lower the learning rate."
                )

    def _numbers_in(self, optimizer: Optimizer) -> list[list[int]]:
        numbers = {parameter: number for number, parameter in enumerate(self._parameters)}
        if any(each not in numbers for each in weights.parameters_of([optimizer])):
            raise UsageError(
                "An optimizer got a parameter that did not exist when the Trainer was made, so no "
                "resume could restore it. Make it at the start, with requires_grad=False."
            )
        return [[numbers[each] for each in group["params"]] for group in optimizer.param_groups]

    def _new_numbers(self, saved: dict[str, Any]) -> dict[int, int]:
        places = {name: number for number, name in enumerate(self._names) if name}
        now = {n: places.get(name, n) for n, name in enumerate(saved.get("names", ())) if name}
        before = (n for n, name in enumerate(saved.get("names", ())) if not name)
        unnamed = (n for n, name in enumerate(self._names) if not name)
        return now | dict(zip(before, unnamed, strict=False))

    def _as_numbered_now(self, saved: dict[str, Any]) -> tuple[dict[int, bool], list[Any]]:
        """What was frozen or thawed, and the optimizers' groups. The model's order may differ."""
        now = self._new_numbers(saved)
        changed = {now.get(n, n): trained for n, trained in saved["changed"].items()}
        return changed, [[[now.get(n, n) for n in g] for g in each] for each in saved["groups"]]

    def select(self, restored: Restored) -> None:
        """Of a sharded parameter and its optimizer's state, only this worker's rows are read."""
        self._engine.parts.select_replica(restored)
        shared = restored.shared
        refuse_another_order(shared.get("first_loose", []), self._first_loose, "than it did")
        now, first = (
            self._new_numbers(shared["thawing"]),
            len(self._names) - len(self._replica.loose),
        )
        loose = sorted(enumerate(shared["loose"], first), key=lambda e: now.get(e[0], e[0]))
        shared["loose"] = [each for _, each in loose]
        encoding.cut_like(shared["model"], weights.live_state_dict(self._model))
        for stored in encoding.stored_in([shared["model"].get(name) for name in self._by_name]):
            stored.is_copied = True
        _, by_optimizer = self._as_numbered_now(shared["thawing"])
        for saved, groups in zip(shared["optimizers"], by_optimizer, strict=True):
            numbers = [number for group in groups for number in group]
            if max(numbers, default=0) < len(self._parameters):  # If not, `load` says so.
                cut_optimizer_state(saved, [self._parameters[number] for number in numbers])

    def load(self, restored: Restored) -> None:
        state = restored.shared
        self._trained = set(state.get("trained", ()))
        self.has_other_replicas = not self._engine.parts.strategy.keeps_replicas(restored)
        changed, by_optimizer = self._as_numbered_now(state["thawing"])
        try:
            self._replica.load_weights(state)
            for number, trained in changed.items():
                self._parameters[number].requires_grad_(trained)
            for each in zip(self._optimizers, state["optimizers"], by_optimizer, strict=True):
                self._load_optimizer(*each)
        except (RuntimeError, ValueError, IndexError) as error:
            raise CheckpointError(
                f"{restored.path} does not fit this model and optimizer: {error}"
            ) from None

    def _load_optimizer(self, optimizer: Optimizer, saved: Any, groups: list[list[int]]) -> None:
        for numbers in groups[len(optimizer.param_groups) :]:  # The loop had added these.
            optimizer.add_param_group({"params": [self._parameters[n] for n in numbers]})
        now = self._numbers_in(optimizer)
        if list(map(sorted, now)) != list(map(sorted, groups)):
            raise ValueError("the optimizer's groups hold other parameters than they did.")
        load_state_dict(optimizer, _reordered(saved, groups, now))


def _reordered(
    state: dict[str, Any], before: Sequence[list[int]], after: Sequence[list[int]]
) -> dict[str, Any]:
    """An optimizer's state dict, for the same parameters in another order within each group."""
    if before == after:
        return state
    places = {n: place for place, n in enumerate(n for group in after for n in group)}
    moved = {old: places[n] for old, n in enumerate(n for group in before for n in group)}
    groups = [dict(group) for group in state["param_groups"]]
    for group, old, new in zip(groups, before, after, strict=True):
        if "param_names" in group:
            names = dict(zip(old, group["param_names"], strict=True))
            group["param_names"] = [names[number] for number in new]
    items = ((moved.get(key, key), value) for key, value in state["state"].items())
    return state | {
        "state": dict(sorted(items, key=lambda item: str(item[0]))),
        "param_groups": groups,
    }


def _is_finite(tensor: torch.Tensor) -> bool:
    # A sum is many times faster, and only if it overflows does it not settle the question.
    is_float = tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.is_sparse
    return bool((is_float and tensor.sum().isfinite()) or tensor.isfinite().all())
