"""Optimizers that need whole tensors, as Muon and Shampoo do, for a sharded model.

Each parameter has an owner, which gathers it with its gradient and state, updates it, and scatters
the result. That gives the unsharded bits, and divides the work.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from operator import methodcaller
from typing import Any

import torch
from torch import nn, optim
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from instep.base import rng
from instep.errors import UsageError
from instep.parallel.sharded.mesh import Mesh
from instep.tensors import nested, shards
from instep.tensors.weights import parameters_of

_BY_ELEMENT = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Adagrad,
    optim.Adadelta,
    optim.ASGD,
    optim.Rprop,
)
# Large enough for an optimizer to factor its state or quantise it in blocks, which a cut splits.
_ROWS, _COLUMNS, _CUTS, _STEPS = 192, 132, 5, 12


def needs_whole_tensors(optimizer: Optimizer) -> bool:
    """Found by a trial on small tensors, unless it is one of torch's that work by element."""
    own = inspect.unwrap(type(optimizer).step)
    if any(own is inspect.unwrap(kind.step) for kind in _BY_ELEMENT):
        return False
    name = type(optimizer).__name__
    try:
        together, cut, apart = (_trial(optimizer, way) for way in ("together", "cut", "apart"))
    except UsageError:
        raise
    except Exception as error:  # It is anyone's code.
        raise _refusal(f"{name}, which fails on other tensors than its own ({error!r})") from None
    if not torch.allclose(together, apart, rtol=1e-4, atol=1e-9):
        raise _refusal(f"{name}, whose update of one parameter depends on the others")
    needs_whole = not torch.allclose(together, cut, rtol=1e-4, atol=1e-9)
    needs_whole = needs_whole or not _runs_on_shards(optimizer)
    if _clear_inner_states(optimizer) and needs_whole:
        raise UsageError(
            f"{name} keeps its state in other optimizers, where a sharded model's whole tensors "
            "cannot reach it. Give Trainer or Engine the list of those optimizers."
        )
    return needs_whole


def _runs_on_shards(optimizer: Optimizer) -> bool:
    """One that makes its state with `torch.zeros(p.shape)` does not, nor one that uses NumPy."""
    real = min(filter(shards.is_shard, parameters_of([optimizer])), key=torch.numel)
    stand_in = nn.Parameter(torch.ones_like(real))
    stand_in.grad = torch.ones_like(real)
    with _leaving_no_trace(optimizer), _holding(optimizer, {real: [stand_in]}, keeps_others=False):
        if marks := _marks(optimizer, real):
            optimizer.state[stand_in] = marks
        with suppress(Exception), implicit_replication():  # It is anyone's code.
            optimizer.step()
            optimizer.step()  # It may use its state only now.
            return True
    return False


def _clear_inner_states(optimizer: Optimizer) -> bool:
    """Whether a trial has left its stand-ins in the optimizers that this one wraps."""
    held, real = nested.flatten(vars(optimizer))[0], set(parameters_of([optimizer]))
    states = [each.state for each in held if isinstance(each, Optimizer)]
    left = [(state, p) for state in states for p in state if torch.is_tensor(p) and p not in real]
    for state, stand_in in left:
        state.pop(stand_in, None)
    return bool(left)


def _marks(optimizer: Optimizer, parameter: torch.Tensor) -> dict[str, Any]:
    """Such as which algorithm it gets."""
    state = optimizer.state.get(parameter, {})
    return {key: value for key, value in state.items() if type(value) in (bool, str)}


def _trial(optimizer: Optimizer, way: str) -> torch.Tensor:
    """How far some steps move two stand-ins for each kind of parameter."""
    held = ((group, p) for group in optimizer.param_groups for p in group["params"] if p.ndim)
    kinds = {(id(group), p.ndim, *_marks(optimizer, p).items()): p for group, p in held}
    draw = rng.generator("optimizer")
    values: list[tuple[torch.Tensor, torch.Tensor]] = []
    for real, scale in ((each, scale) for each in kinds.values() for scale in (1, 30)):
        shape = (_ROWS, _COLUMNS, *[1] * real.ndim)[: real.ndim]
        by_row = torch.linspace(0.1, 2, _ROWS, device="cpu").view(-1, *[1] * (real.ndim - 1))
        drawn = torch.randn(1 + _STEPS, *shape, generator=draw, dtype=torch.float32, device="cpu")
        values.append((real, (drawn * by_row * scale).to(real.device)))
    parts = _CUTS if way == "cut" else 1
    pieces = [(p, piece) for p, each in values for piece in each.chunk(parts, dim=1)]
    moves = []
    for some in [[each] for each in pieces] if way == "apart" else [pieces]:
        stand_ins: dict[torch.Tensor, list[torch.Tensor]] = {}
        made = [nn.Parameter(each[0].clone()) for _, each in some]
        for (real, _), parameter in zip(some, made, strict=True):
            stand_ins.setdefault(real, []).append(parameter)
        with _leaving_no_trace(optimizer), _holding(optimizer, stand_ins, keeps_others=False):
            for (real, _), parameter in zip(some, made, strict=True):
                if marks := _marks(optimizer, real):
                    optimizer.state[parameter] = marks
            for step in range(1, 1 + _STEPS):
                for (_, each), parameter in zip(some, made, strict=True):
                    parameter.grad = each[step].clone()
                optimizer.step()
            for value in (v for each in made for v in optimizer.state[each].values()):
                if torch.is_tensor(value) and type(value) is not torch.Tensor:
                    raise _refusal(f"{type(optimizer).__name__}, whose state is quantised")
        moves += [(p.detach() - each[0]).flatten() for (_, each), p in zip(some, made, strict=True)]
    return torch.cat(moves)


@contextmanager
def _leaving_no_trace(optimizer: Optimizer) -> Iterator[None]:
    own, groups = copy.copy(vars(optimizer)), [dict(each) for each in optimizer.param_groups]
    for group in optimizer.param_groups:  # A warm-up begins at 0, where nothing would show.
        rate = group.get("lr")
        group["lr"] = torch.full_like(rate, 0.1) if torch.is_tensor(rate) else 0.1
    vars(optimizer).update({name: {} for name in own if name.endswith("_hooks")})
    try:
        with rng.ForkedRng(torch.device("cpu")), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        vars(optimizer).update(own)
        for group, before in zip(optimizer.param_groups, groups, strict=True):
            group.clear()
            group.update(before)


@contextmanager
def _holding(
    optimizer: Optimizer, stand_ins: Mapping[Any, Sequence[torch.Tensor]], keeps_others: bool
) -> Iterator[None]:
    """In place, since an optimizer may wrap another and share its groups."""
    before = [list(group["params"]) for group in optimizer.param_groups]
    for group, held in zip(optimizer.param_groups, before, strict=True):
        group["params"][:] = [new for p in held for new in stand_ins.get(p, [p] * keeps_others)]
    try:
        yield
    finally:
        for group, held in zip(optimizer.param_groups, before, strict=True):
            group["params"][:] = held
        for each in (new for news in stand_ins.values() for new in news):
            optimizer.state.pop(each, None)


@torch.no_grad()
def update_whole(optimizer: Optimizer, mesh_of: Mapping[torch.Tensor, Mesh]) -> None:
    """Every worker must call it. Only state with a parameter's shape stays sharded."""
    held = [p for group in optimizer.param_groups for p in group["params"] if p in mesh_of]
    used = [each for each in held if each.grad is not None]
    owners = {p: number % mesh_of[p].group.size for number, p in enumerate(used)}
    stand_ins: dict[torch.Tensor, list[torch.Tensor]] = {each: [] for each in held}
    for shard, owner in owners.items():
        mesh, state = mesh_of[shard], optimizer.state.get(shard, {})
        is_mine = owner == mesh.group.index
        value, gradient = (mesh.whole(each, is_mine) for each in (shard, shard.grad))
        state = {k: mesh.whole(v, is_mine) if shards.is_shard(v) else v for k, v in state.items()}
        if value is not None:
            stand_ins[shard] = [whole := nn.Parameter(value)]
            whole.grad, optimizer.state[whole] = gradient, state
    with _holding(optimizer, stand_ins, keeps_others=True):
        optimizer.step()
        states = {shard: optimizer.state[news[0]] for shard, news in stand_ins.items() if news}
    for shard, owner in owners.items():
        mesh, state = mesh_of[shard], states.get(shard, {})
        mesh.scatter(next(iter(stand_ins[shard]), None), owner, shards.local(shard), len(shard))
        shaped = {k: v for k, v in state.items() if getattr(v, "shape", None) == shard.shape}
        kinds = {key: value.dtype for key, value in shaped.items()}
        rest = {key: value for key, value in state.items() if key not in shaped}
        kinds, rest = mesh.group.broadcast("update", (kinds, rest), owner)
        kept, move = optimizer.state[shard], methodcaller("to", shard.device)
        for key, value in rest.items():
            kept[key] = value if key == "step" else nested.map_tensors(value, move)
        for key, dtype in kinds.items():
            if key not in kept:
                kept[key] = torch.empty_like(shard, dtype=dtype)
            mesh.scatter(shaped.get(key), owner, shards.local(kept[key]), len(shard))


def _refusal(what: str) -> UsageError:
    return UsageError(f"A sharded model cannot be trained with {what}. Leave out one of them.")
