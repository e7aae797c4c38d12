"""Workers that should hold one model, and do not."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from instep import checksums, weights
from instep.comm.group import Group
from instep.errors import name_some
from instep.tracebacks import current_line
from instep.world import World

# No tensor has this name.
_MODES = ""


def modes(model: nn.Module) -> list[bool]:
    return [module.training for module in model.modules()]


def repair(world: World, group: Group, model: nn.Module, call: str) -> None:
    """Give the group's workers the first one's tensors where they differ, and warn of it."""
    if group.singleton:
        return
    names = group.differing(call, checksums.of_model(model) | {_MODES: modes(model)})
    if _MODES in names:
        names.remove(_MODES)
        world.warn(
            "modes",
            "the workers' modes differ: some have the model in train() mode and some in eval(), "
            "so dropout and BatchNorm depend on the worker. Call model.train() after model.eval(), "
            f"also under `if world.is_main`. Found at {current_line()}.",
        )
    if names:
        _take_first(group, model, names, call)
        _warn(world, names, "All now have worker 0's")


def take_first_where_different(group: Group, model: nn.Module, call: str) -> None:
    """The same without a warning, for a model that has only just been made."""
    if names := group.differing(call, checksums.of_model(model)):
        for name in names:  # One at a time, so that no second copy of the model is held.
            _take_first(group, model, [name], call)


@contextmanager
def one_model(world: World, model: nn.Module, call: str, warns: bool) -> Iterator[None]:
    """Within the block all workers have worker 0's tensors. Afterwards they have their own."""
    names = []
    if not world.group.singleton:
        names = world.group.differing(call, checksums.of_model(model))
    own = _selected(model, names) if names else {}
    if names:
        _take_first(world.group, model, names, call)
        if warns:
            _warn(world, names, "Worker 0's is evaluated")
    try:
        yield
    finally:
        if names:
            _load(model, own)


def _selected(model: nn.Module, names: list[str]) -> dict[str, object]:
    state = model.state_dict()
    return {name: state[name].to("cpu", copy=True) for name in names}


def _load(model: nn.Module, tensors: dict[str, object]) -> None:
    state = model.state_dict()
    state.update(tensors)
    model.load_state_dict(state)


def _take_first(group: Group, model: nn.Module, names: list[str], call: str) -> None:
    first = group.broadcast(call, _selected(model, names) if group.index == 0 else None)
    if group.index:
        _load(model, first)


def _warn(world: World, names: list[str], outcome: str) -> None:
    world.warn(
        "drift",
        f"the workers had different values in {name_some(map(weights.plain_name, names))}. "
        f"{outcome}. Change a model alike on every worker: not under `if world.is_main`, and not "
        f"in a forward pass. Found at {current_line()}.",
    )
