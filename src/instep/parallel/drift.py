"""Workers that should hold one model, and do not."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from instep.comm.collectives.group import Group
from instep.errors import MismatchError, name_some
from instep.parallel.buffers import Buffers
from instep.tensors import checksums, weights
from instep.tracebacks import current_line


def require_one_model(group: Group, model: nn.Module, call: str) -> None:
    """Raise an error on all of the group's workers unless they have the same tensors.

    Running statistics are taken from the first. They move when it alone runs the model, as to draw
    samples, and so they would in one process.
    """
    if group.singleton or not (names := group.differing(call, checksums.of_model(model))):
        return
    buffers = Buffers.of(model)
    running = {slot.path for slot in buffers.statistics + buffers.counters}
    refuse([name for name in names if weights.plain_name(name) not in running])
    _take_first(group, model, names, call)


def refuse(names: list[str]) -> None:
    if names:
        raise MismatchError(
            f"The workers differ in {name_some(map(weights.plain_name, names))}, so they no longer "
            "train one model. Make such a change on every worker alike, and not under "
            f"`if world.is_main`. Found at {current_line()}."
        )


def take_first_where_different(group: Group, model: nn.Module, call: str) -> None:
    """Give all workers the first one's tensors, for a model that has only just been made."""
    # One at a time, so that no second copy of the model is held.
    for name in group.differing(call, checksums.of_model(model)):
        _take_first(group, model, [name], call)


@contextmanager
def first_workers_model(group: Group, model: nn.Module, call: str) -> Iterator[None]:
    """Within the block all workers have worker 0's tensors. Afterwards they have their own."""
    names = [] if group.singleton else group.differing(call, checksums.of_model(model))
    own = _selected(model, names) if names else {}
    if names:
        _take_first(group, model, names, call)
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
