"""The user's optimizers: which parameters a pass serves, and which updates may go ahead."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from instep import internals
from instep.engine.device_skip import DeviceSkip
from instep.engine.losses import Trained
from instep.errors import UsageError
from instep.parallel.strategy import Strategy
from instep.tensors.weights import parameters_of

#: The positions of some of the engine's optimizers.
Choice = tuple[int, ...]


class Optimizers:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        strategy: Strategy,
        skip: DeviceSkip,
        step: Callable[[Optimizer], object],
    ) -> None:
        #: `step` is `optimizer.step()`, or for plain SGD its kernels alone: see speedups/sgd.py.
        self._skip, self._step = skip, step
        self._model, self._optimizers, self._strategy = model, optimizers, strategy
        self._model_parameters = list(model.parameters())
        self._places = {id(each): place for place, each in enumerate(self._model_parameters)}
        self.all: Choice = tuple(range(len(optimizers)))
        self._last_choice = self.all
        #: Every parameter that a pass has given an optimizer a gradient for.
        self.ever_trained: set[torch.Tensor] = set()
        self._trained: dict[Choice, list[torch.Tensor]] = {}
        #: For each optimizer with a new gradient, whether to apply it. Only a device may know yet.
        self._ready: dict[int, bool | torch.Tensor] = {}

    def choose(self, optimizer: Any) -> Choice:
        if optimizer is None:
            return self.all
        wanted = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        choice = tuple(i for i, each in enumerate(self._optimizers) if each in wanted)
        if not choice or len(choice) != len(wanted):
            raise UsageError(
                "That optimizer is not one of those that were given at the start. Give Trainer or "
                "Engine a list of all of them."
            )
        return choice

    def _candidates(self, choice: Choice) -> list[torch.Tensor]:
        theirs = parameters_of([self._optimizers[index] for index in choice])
        known = self._places
        # In the model's order, since an optimizer that was filled from a `set` has any.
        return (
            self._model_parameters + theirs
            if choice == self.all
            else sorted(theirs, key=lambda p: known.get(id(p), len(known)))
        )

    def parameters(self, choice: Choice) -> list[torch.Tensor]:
        """Those that get a gradient. One may come twice."""
        return [parameter for parameter in self._candidates(choice) if parameter.requires_grad]

    def prepare(self, choice: Choice) -> Trained:
        """Call it whenever `parameters` has changed."""
        if not self.parameters(choice):
            raise UsageError("No parameter requires a gradient, so there is nothing to train.")
        self._trained[choice] = list(dict.fromkeys(self.parameters(choice)))
        self.ever_trained |= set(self._trained[choice]) & set(parameters_of(self._optimizers))
        for parameter in self._candidates(choice):
            parameter.grad = None  # One that was just frozen would keep its last gradient.
        return Trained(self._model, self._trained[choice], only_these=choice != self.all)

    def gradient_ready(self, choice: Choice, applies: bool | torch.Tensor) -> None:
        self._last_choice, self._version = choice, internals.version(self._trained[choice][-1])
        for index in choice:
            self._ready[index] = applies

    def stepped_by_script(self) -> Choice | None:
        """Those of the last pass, if it got no update and the weights have changed all the same."""
        choice = self._last_choice
        if self._ready and internals.version(self._trained[choice][-1]) != self._version:
            self._ready.clear()
            return choice
        return None

    def can_skip_on_device(self, choice: Choice) -> bool:
        return all(self._skip.can_skip(self._optimizers[index]) for index in choice)

    def clip(self, max_norm: float, norm_type: float) -> torch.Tensor:
        if not self._ready:
            raise UsageError("Call clip_grad_norm between backward and update.")
        return self._strategy.clip(self._trained[self._last_choice], max_norm, norm_type)

    def discard(self, choice: Choice) -> None:
        """Leave nothing of a pass that failed."""
        for parameter in self._trained[choice]:
            parameter.grad = None
        for index in choice:
            self._ready.pop(index, None)

    def step(self, optimizer: Any) -> Choice:
        """Step the given optimizers, or those of the last pass, where the gradient is finite."""
        choice = self._last_choice if optimizer is None else self.choose(optimizer)
        if any(index not in self._ready for index in choice):
            raise UsageError("Call backward before each update.")
        for index in choice:
            applies, each = self._ready.pop(index), self._optimizers[index]
            if isinstance(applies, torch.Tensor):
                self._skip.update(each, applies, partial(self._strategy.update, each, self._step))
            elif applies:
                self._strategy.update(each, self._step)
        return choice
