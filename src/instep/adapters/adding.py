"""A trial of a script's own backward pass: does it only add to the gradient that is there?

In one process such code finds the earlier micro-batches' sum in `.grad`, and here it finds none.
That changes nothing for a mask or a projection, and it does for clipping or a normalised step.
"""

from collections.abc import Callable, Mapping

import torch

import instep

# The earlier gradient is made so much larger that a limit which is seldom reached shows too.
_LARGER, _MOST_COMPARED = 256, 4096


def only_adds(
    world: instep.World, run: Callable[[], object], earlier: Mapping[torch.Tensor, torch.Tensor]
) -> bool:
    """`earlier` has gradients that `run` may find. It leaves their `.grad` empty. Local."""
    generators = world.generator_state()

    def gradients() -> dict[torch.Tensor, torch.Tensor]:
        run()
        world.set_generator_state(generators)
        found = {each: _sample(each.grad) for each in earlier if each.grad is not None}
        for each in earlier:
            each.grad = None
        return found

    once, again = gradients(), gradients()
    for parameter, gradient in earlier.items():
        parameter.grad = gradient * _LARGER
    together, gap, allowed = gradients(), 0.0, 0.0
    for parameter, gradient in earlier.items():
        before, own = _sample(gradient) * _LARGER, once.get(parameter, 0)
        gap += _squares(together.get(parameter, 0) - before - own)
        allowed += _squares(before * torch.finfo(gradient.dtype).eps)
        allowed += _squares(again.get(parameter, 0) - own)  # Some kernels never repeat their bits.
    return not gap > 1000 * allowed  # A gradient that has overflowed shows nothing.


def _sample(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.detach().to_dense().flatten()
    return values[:: 1 + len(values) // _MOST_COMPARED].to("cpu", torch.float64, copy=True)


def _squares(values: torch.Tensor | int) -> float:
    return float(torch.as_tensor(values).square().sum())
