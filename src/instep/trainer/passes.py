"""The passes of a step: which parameters each one serves, and whether its update may go ahead."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from instep.comm.group import Group
from instep.data.sources import Work
from instep.errors import NonFiniteError, UsageError
from instep.step import updates
from instep.step.backward import Backward, Outcome, Place
from instep.step.losses import LossFunction
from instep.step.precision import Precision
from instep.trainer.checks import parameters_of
from instep.world import World

#: The positions of some of the trainer's optimizers.
Choice = tuple[int, ...]


class Passes:
    def __init__(
        self,
        world: World,
        replica: Group,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        precision: Precision,
        *,
        compress: str | None,
        compiles: bool,
        captures: bool,
        skips_nonfinite: bool,
    ) -> None:
        self._world, self._replica, self._model = world, replica, model
        self._optimizers, self._precision, self._compress = optimizers, precision, compress
        self._compiles, self._captures = compiles, captures
        self._skips_nonfinite = skips_nonfinite
        self._model_parameters = list(model.parameters())
        self.everything: Choice = tuple(range(len(optimizers)))
        self._last_choice = self.everything
        self._backwards: dict[Choice, tuple[list[int], Backward]] = {}
        self._compiled: dict[LossFunction, LossFunction] = {}
        #: For each optimizer with a fresh gradient, whether it may be applied.
        self._fresh: dict[int, bool] = {}
        self._restored: dict[Choice, dict[str, Any]] = {}

    def choose(self, optimizer: Any) -> Choice:
        if optimizer is None:
            return self.everything
        wanted = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        choice = tuple(i for i, each in enumerate(self._optimizers) if each in wanted)
        if not choice or len(choice) != len(wanted):
            raise UsageError(
                "That optimizer is not one of this trainer's, so no checkpoint would hold it. "
                "Give Trainer a list of all of them."
            )
        return choice

    def backward(
        self,
        work: Work,
        loss_fn: LossFunction,
        choice: Choice,
        place: Place,
        wishes: int,
        step: int,
    ) -> Outcome:
        if self._compiles:
            if loss_fn not in self._compiled:
                self._compiled[loss_fn] = torch.compile(loss_fn)
            loss_fn = self._compiled[loss_fn]
        outcome = self._backward_for(choice).run(work, loss_fn, place, wishes)
        finite = outcome.loss_is_finite and outcome.gradient_is_finite
        excused = outcome.loss_is_finite and self._precision.absorbs(overflowed=not finite)
        if not finite and not excused and not self._skips_nonfinite:
            raise NonFiniteError(
                f"The {'gradient' if outcome.loss_is_finite else 'loss'} is NaN or infinite at "
                f"step {step} (epoch {place.epoch}, batch {place.batch}); no update was made. "
                'Check the data and the learning rate, or pass on_nonfinite="skip".'
            )
        self._last_choice = choice
        for index in choice:
            self._fresh[index] = finite
        return outcome

    def clip(self, max_norm: float, norm_type: float) -> torch.Tensor:
        if not self._fresh:
            raise UsageError("Call clip_grad_norm between trainer.backward and trainer.update.")
        parameters = self._backwards[self._last_choice][1].parameters
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def update(self, optimizer: Any) -> Choice:
        """Step the given optimizers, or those of the last backward pass."""
        choice = self._last_choice if optimizer is None else self.choose(optimizer)
        if any(index not in self._fresh for index in choice):
            raise UsageError("Call trainer.backward(batch) before each trainer.update().")
        for index in choice:
            if self._fresh.pop(index):
                updates.apply(self._optimizers[index])
        return choice

    def _backward_for(self, choice: Choice) -> Backward:
        """Made anew whenever the user has frozen, thawed or added parameters."""
        whole = choice == self.everything
        candidates = parameters_of([self._optimizers[index] for index in choice])
        if whole:
            candidates = self._model_parameters + candidates
        trained = [parameter for parameter in candidates if parameter.requires_grad]
        signature = list(map(id, trained))
        if choice not in self._backwards or self._backwards[choice][0] != signature:
            if not trained:
                raise UsageError("No parameter requires a gradient, so there is nothing to train.")
            for parameter in candidates:
                parameter.grad = None  # One that was just frozen would keep its last gradient.
            backward = Backward(
                self._world,
                self._replica,
                self._model,
                list(dict.fromkeys(trained)),
                self._precision,
                compress=self._compress,
                only_mine=not whole,
                captures=self._captures,
            )
            if state := self.state_dict().get(choice):
                backward.load_state_dict(state)
            self._backwards[choice] = signature, backward
            self._restored.pop(choice, None)
        return self._backwards[choice][1]

    def state_dict(self) -> dict[Choice, dict[str, Any]]:
        return self._restored | {c: made.state_dict() for c, (_, made) in self._backwards.items()}

    def load_state_dict(self, state: dict[Choice, dict[str, Any]], same_workers: bool) -> None:
        """What compression still owes belongs to one worker, and is dropped at another size."""
        self._restored = (
            state if same_workers else {c: {"listed": s["listed"]} for c, s in state.items()}
        )
