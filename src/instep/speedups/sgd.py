"""Plain SGD's step as the kernels that it would call, without `Optimizer.step`'s wrappers.

It uses private parts of torch. Where torch has renamed one, the usual step is taken.
"""

import sys
from typing import Any

import torch
from torch.optim import SGD, Optimizer

_EXTRAS = ("weight_decay", "nesterov", "maximize", "dampening")


def step_any(optimizer: Optimizer) -> None:
    """`optimizer.step()`, or for plain SGD the very kernels that it would call."""
    if not (type(optimizer) is SGD and _has_plain_step(optimizer) and _step_sgd(optimizer)):
        groups = _partly_new_groups(optimizer) if type(optimizer) is SGD else []
        for group in groups:
            group["fused"] = False
        try:
            optimizer.step()
        finally:
            for group in groups:
                group["fused"] = True


def _partly_new_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Fused SGD fails where only some parameters have a momentum, as after unfreezing."""

    def is_partly_new(group: dict[str, Any]) -> bool:
        used = (optimizer.state.get(each, {}) for each in group["params"] if each.grad is not None)
        return len({state.get("momentum_buffer") is None for state in used}) > 1

    return [group for group in optimizer.param_groups if group["fused"] and is_partly_new(group)]


def _has_plain_step(optimizer: Optimizer) -> bool:
    """Whether nothing but its class's own `step` would run."""
    own, shared = vars(optimizer), vars(sys.modules[Optimizer.__module__])
    # A registry of hooks that torch has renamed counts as not empty.
    return (
        "found_inf" not in own
        and ("step" not in own or _is_a_schedulers(own["step"]))
        and not own.get("_optimizer_step_pre_hooks", True)
        and not own.get("_optimizer_step_post_hooks", True)
        and not shared.get("_global_optimizer_pre_hooks", True)
        and not shared.get("_global_optimizer_post_hooks", True)
    )


def _is_a_schedulers(step: Any) -> bool:
    # A wrapper of the scheduler's wrapper may have copied its mark, but not its code.
    return hasattr(step, "_wrapped_by_lr_sched") and "lr_scheduler" in step.__code__.co_filename


def _step_sgd(optimizer: Optimizer) -> bool:
    """False, with nothing changed, where the step needs more than the usual kernels."""
    work, state = [], optimizer.state
    for group in optimizer.param_groups:
        extras = not group["fused"] and any(group[name] for name in _EXTRAS)
        if extras or group["differentiable"] or type(group["lr"]) is not float:
            return False
        parameters = [p for p in group["params"] if p.grad is not None]
        velocities = [state[p].get("momentum_buffer") for p in parameters if group["momentum"]]
        if len({p.dtype for p in parameters}) != 1 or any(v is None for v in velocities):
            return False
        work.append((group, parameters, [p.grad for p in parameters], velocities))
    with torch.no_grad():
        for group, parameters, gradients, velocities in work:
            if group["fused"]:
                settings = {name: group[name] for name in ("lr", "momentum", *_EXTRAS)}
                settings["is_first_step"] = False
                torch._fused_sgd_(parameters, gradients, velocities, **settings)
                continue
            if velocities:
                torch._foreach_mul_(velocities, group["momentum"])
                torch._foreach_add_(velocities, gradients)
            torch._foreach_add_(parameters, velocities or gradients, alpha=-group["lr"])
    optimizer._opt_called = True  # type: ignore[attr-defined]  # A scheduler looks for it.
    return True
