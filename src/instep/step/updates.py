"""An optimizer's step. SGD's own costs a small model several times its arithmetic."""

from typing import Any

import torch
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_EXTRAS = ("weight_decay", "nesterov", "maximize", "dampening")


def apply(optimizer: Optimizer) -> None:
    """`optimizer.step()`, or the very kernels that it would call."""
    if not (_is_plain_sgd(optimizer) and _step_sgd(optimizer)):
        optimizer.step()


def _is_plain_sgd(optimizer: Optimizer) -> bool:
    patched = vars(optimizer).get("step")
    return (
        type(optimizer) is SGD
        and (patched is None or _is_a_schedulers(patched))
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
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
        velocities = []
        if group["momentum"]:
            velocities = [state[p].get("momentum_buffer") for p in parameters]
        if len({p.dtype for p in parameters}) != 1 or any(v is None for v in velocities):
            return False
        work.append((group, parameters, [p.grad for p in parameters], velocities))
    with torch.no_grad():
        for group, parameters, gradients, velocities in work:
            if group["fused"]:
                settings = {name: group[name] for name in ("lr", "momentum", *_EXTRAS)}
                torch._fused_sgd_(
                    parameters, gradients, velocities, is_first_step=False, **settings
                )
                continue
            if velocities:
                torch._foreach_mul_(velocities, group["momentum"])
                torch._foreach_add_(velocities, gradients)
            torch._foreach_add_(parameters, velocities or gradients, alpha=-group["lr"])
    optimizer._opt_called = True  # type: ignore[attr-defined]  # A scheduler looks for it.
    return True
