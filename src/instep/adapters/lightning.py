"""Lightning's `Trainer`, from the package `lightning` or `pytorch_lightning`."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib import import_module
from itertools import count
from typing import TYPE_CHECKING, Any

import torch

import instep
from instep.adapters.attributes import Snapshot
from instep.adapters.lightning_feed import Feed, ShowingPlainLoaders
from instep.adapters.lightning_stopping import Agreeing
from instep.adapters.logged import LoggedCalls
from instep.adapters.steps import (
    Steps,
    accumulation,
    fresh,
    mix_in,
    refusal,
)

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object

_KEY = "instep"
_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
_STAGES = ("train", "validation", "test", "predict")
_BATCH_HOOKS = [f"on_{stage}_batch_{end}" for stage in _STAGES for end in ("start", "end")]
# These have hooks for batches, and do not look at them.
_BLIND = ("Checkpoint", "ProgressBar", "LearningRateMonitor", "Timer", "DeviceStatsMonitor")


def prepare(trainer: Any, global_batch: int | None, exact: bool) -> None:
    base = next(each for each in type(trainer).__mro__[::-1] if each.__name__ == "Trainer")
    pl, strategy = import_module(base.__module__.partition(".trainer")[0]), trainer.strategy
    if not isinstance(strategy, pl.strategies.SingleDeviceStrategy) or "XLA" in repr(strategy):
        raise refusal(
            type(strategy).__name__,
            "Give Trainer devices=1 and no strategy, and start the workers with instep run.",
        )
    world = instep.init(None, exact=exact, device=strategy.root_device.type)
    mix_in(strategy, _Dealing)
    mix_in(trainer, ShowingPlainLoaders)
    strategy.pl, strategy.world, strategy.global_batch = pl, world, global_batch
    strategy.global_rank, strategy.local_rank = world.rank, world.local_rank
    strategy.node_rank = next(n for n, host in enumerate(world.hosts) if world.rank in host)
    pl.utilities.rank_zero_only.rank = world.rank
    if not any(isinstance(each, Agreeing) for each in trainer.callbacks):
        trainer.callbacks.append(type("Agreeing", (Agreeing, pl.Callback), {})())


def _detached(output: Any) -> Any:
    if isinstance(output, dict) and isinstance(output.get("loss"), torch.Tensor):
        return output | {"loss": output["loss"].detach()}
    return output.detach() if isinstance(output, torch.Tensor) else output


class _Dealing(_Base):
    """Comes before the class of a strategy for one device."""

    pl: Any
    world: instep.World
    global_batch: int | None
    #: The epoch, the batch and the dealer's state, until the training has gone on from there.
    restored: tuple[int, int, Any] | None = None
    #: The step and number of the loop's batch, and of its last one in training.
    place: Any = None
    trained_up_to: Any = None
    train_feed: Any = None
    #: The calls of `validate`, `test` and `predict`.
    evaluations = 0
    shows_batches, _is_inside = True, False
    _trained: Any = None, []
    _evaluated: Any = None, []

    @property
    def root_device(self) -> torch.device:
        return self.world.device

    @property
    def is_global_zero(self) -> bool:
        return self.world.is_main

    @property
    def trainer(self) -> Any:
        return self.lightning_module.trainer

    def barrier(self, name: str | None = None, *_: Any, **__: Any) -> None:
        if name == "pre_setup":
            self._share_prepared_data()
        if not self._is_inside:
            self.world.barrier()

    def _share_prepared_data(self) -> None:
        """`prepare_data` has run on one worker. If it has set attributes, the others run it too."""
        for holder, before in self._unprepared:
            changed = {key for key, value in vars(holder).items() if before.get(key) is not value}
            for rank, theirs in enumerate(done := self.world.gather(changed)):
                if done[0] - theirs:  # One at a time, since it may write files too.
                    if rank == self.world.rank:
                        holder.prepare_data()
                    self.world.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self._is_inside else self.world.broadcast(obj)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(self.broadcast(decision))

    def setup_environment(self) -> None:
        self.world = instep.init(None, exact=self.world.exact, device=self.root_device.type)
        self.restored = self.place = self.train_feed = self.trained_up_to = None
        # For a `setup` hook that asks for the number of steps, and so makes the loader early.
        self.steps = Steps(self.world, {"model": torch.nn.Module()}, {}, {})
        holders = self.trainer.datamodule, self.lightning_module
        preparing = (each for each in holders if self._overrides(each, ["prepare_data"]))
        self._unprepared = [(each, dict(vars(each))) for each in preparing]
        super().setup_environment()

    def setup(self, trainer: Any) -> None:
        module, is_fitting = self.lightning_module, trainer.state.fn == "fit"
        if is_fitting and not module.automatic_optimization:
            raise refusal("manual optimization", "Write that loop with instep.Engine.")
        for name in ("training_step", "validation_step", "test_step", "predict_step"):
            if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
                raise refusal(f"{name}(dataloader_iter)", "Have it take a batch.")
        if any(isinstance(each, self.pl.callbacks.BatchSizeFinder) for each in trainer.callbacks):
            raise refusal("BatchSizeFinder", "Set the batch size yourself.")
        if getattr(trainer, "_val_check_time_interval", None) is not None:
            raise refusal("a val_check_interval in time", "Give a number of batches.")
        self.precision_plugin.convert_module(module)
        self.model_to_device()
        rules = {("self", "_current_fx_name"): "own"}
        self.steps = Steps(self.world, {"model": module}, {"self": module}, rules)
        blind = (Agreeing, *(getattr(self.pl.callbacks, name) for name in _BLIND))
        self._seeing = [each for each in trainer.callbacks if not isinstance(each, blind)]
        self.shows_batches = self.world.broadcast(
            any(self._overrides(each, _BATCH_HOOKS) for each in (module, *self._seeing))
            or any(self._overrides(each, _TRANSFER_HOOKS) for each in (module, trainer.datamodule))
        )
        self.evaluations += not is_fitting
        for each in trainer.callbacks:
            if isinstance(each, self.pl.callbacks.BasePredictionWriter) and not self.world.is_main:
                each.write_on_batch_end = each.write_on_epoch_end = lambda *_, **__: None
        super().setup(trainer)
        if is_fitting:
            self.steps.begin_training(self.optimizers[0])

    def _overrides(self, holder: Any, hooks: Any) -> bool:
        is_overridden = self.pl.utilities.model_helpers.is_overridden
        return holder is not None and any(is_overridden(name, holder) for name in hooks)

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer, trains = self.trainer, self.trainer.training
        dataloader = dataloader.loader if isinstance(dataloader, Feed) else dataloader
        if not trains:
            return Feed(self, dataloader, trains)
        batch = getattr(getattr(dataloader, "batch_sampler", None), "batch_size", None)
        scheduling = self.pl.callbacks.GradientAccumulationScheduler
        if schedules := [each for each in trainer.callbacks if isinstance(each, scheduling)]:
            accumulation(
                self.world, max(schedules[0].scheduling.values()), batch, None, "scheduling"
            )
        else:
            stated, setting = trainer.accumulate_grad_batches, "accumulate_grad_batches"
            setattr(
                trainer,
                setting,
                accumulation(self.world, stated, batch, self.global_batch, setting),
            )
        self.train_feed = Feed(self, dataloader, trains)
        return self.train_feed

    def batch_to_device(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        feeds = self.trainer.feeds()
        if len(feeds) > 1 and (self.trainer.training or not feeds[dataloader_idx].places):
            raise refusal("a batch that comes from several loaders", "Join them in one data set.")
        self.place, self._loader_index = feeds[dataloader_idx].places.popleft(), dataloader_idx
        return super().batch_to_device(batch, device, dataloader_idx)

    def training_step(self, *arguments: Any) -> Any:
        (step, number), plain, trainer = self.place, super().training_step, self.trainer
        self.restored, self.trained_up_to = None, self.place
        if self._trained[0] is not step:
            if (step.first + len(step)) % trainer.accumulate_grad_batches and not step.is_last:
                raise refusal("accumulate_grad_batches changing", "Give the loader num_workers=0.")
            run = self._runner(plain, "train", step, arguments, self._differentiate)
            # For its last epoch, stochastic weight averaging turns the backward pass off.
            is_forward_only = getattr(trainer.fit_loop, "_skip_backward", False)
            last = self.steps.take_gradients(copies=True) if is_forward_only else None
            wrapper = "backward" if self._overrides(self.lightning_module, ["backward"]) else None
            self._trained = step, self.steps.train(trainer.global_step, step, run, wrapper)
            # Lightning clears the gradient between a step's first forward pass and its backward.
            self._put_back = last or self.steps.take_gradients()
        return self._replay(self._trained[1][number])

    def _differentiate(self, output: Any) -> Any:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, torch.Tensor):
            scaled = loss / self.trainer.accumulate_grad_batches
            if scaler := getattr(self.precision_plugin, "scaler", None):
                scaled = scaler.scale(scaled)
            self.precision_plugin.backward(scaled, self.lightning_module, self.optimizers[0])
            return loss.detach()
        return None

    def backward(self, closure_loss: Any, *_: Any, **__: Any) -> Any:
        """The pass has run already, and only the hooks are left."""
        self._put_back()
        closure_loss = self.precision_plugin.pre_backward(closure_loss, self.lightning_module)
        return self.precision_plugin.post_backward(closure_loss, self.lightning_module)

    def optimizer_step(self, optimizer: Any, closure: Any, *arguments: Any, **options: Any) -> Any:
        calls = count()

        def with_gradients() -> Any:
            if next(calls):
                raise refusal("an optimizer that runs a step twice", "Use instep.Engine for it.")
            loss = closure()
            self._put_back()  # For a step whose micro-batches were skipped.
            return loss

        return super().optimizer_step(optimizer, with_gradients, *arguments, **options)

    def validation_step(self, *arguments: Any) -> Any:
        return self._evaluate(super().validation_step, "validation", arguments)

    def test_step(self, *arguments: Any) -> Any:
        return self._evaluate(super().test_step, "test", arguments)

    def predict_step(self, *arguments: Any) -> Any:
        return self._evaluate(super().predict_step, "predict", arguments)

    def _evaluate(self, plain: Callable[..., Any], stage: str, arguments: tuple[Any, ...]) -> Any:
        step, number = self.place
        if self._evaluated[0] is not step:
            run = self._runner(plain, stage, step, arguments, lambda _: None)
            self._evaluated = step, self.steps.evaluate(self.trainer.global_step, step, run)
        return self._replay(self._evaluated[1][number])

    def _runner(
        self,
        plain: Callable[..., Any],
        stage: str,
        step: Any,
        arguments: tuple[Any, ...],
        differentiate: Callable[[Any], Any],
    ) -> Callable[[int], tuple[Any, Any]]:
        """`arguments` are those of the step's first batch, whose hooks the loop has run."""
        self._logged = LoggedCalls(
            self.lightning_module, self.trainer.loggers
        )  # A hook may add one.

        def run(number: int) -> tuple[Any, Any]:
            index = (step.first + number,)
            if step[number] is None:  # Lightning skips such a batch.
                return None, (None, [])
            with ExitStack() as stack:
                self._is_inside = True
                stack.callback(setattr, self, "_is_inside", False)
                if stage == "train":
                    progress = self.trainer.fit_loop.epoch_loop.batch_progress
                    stack.callback(setattr, progress, "is_last_batch", progress.is_last_batch)
                    progress.is_last_batch = step.is_last and number == len(step) - 1
                is_ready = self.shows_batches and number == self.place[1]
                batch = (
                    fresh(arguments[0])
                    if is_ready
                    else self._ready(fresh(step[number]), stage, index, stack)
                )
                with self._logged.recording(batch, self.pl) as calls:
                    output = plain(batch, *(*index, *arguments[2:])[: len(arguments) - 1])
                loss = differentiate(output)
                return loss, (_detached(output), calls)

        return run

    def _ready(self, batch: Any, stage: str, index: tuple[int], stack: ExitStack) -> Any:
        """As the loop would make it. What its hooks do to the module lasts for this batch."""
        trainer, module, hook = self.trainer, self.lightning_module, f"on_{stage}_batch_start"
        batch = self.precision_plugin.convert_input(batch)
        if not self.shows_batches:
            return super().batch_to_device(batch, None, self._loader_index)
        transfers = self._overrides(trainer.datamodule, _TRANSFER_HOOKS[:1])
        holder = trainer.datamodule if transfers else module
        watched = {id(each): vars(each) for each in (module, *self._seeing)}
        before = Snapshot(watched)
        with self._logged.recording(batch, self.pl):
            batch = holder.on_before_batch_transfer(batch, self._loader_index)
            batch = super().batch_to_device(batch, None, self._loader_index)
            more = (self._loader_index,) * (len(trainer.feeds()) > 1)
            for callback in self._seeing:
                getattr(callback, hook)(trainer, module, batch, *index, *more)
            getattr(module, hook)(batch, *index, *more)
        stack.callback(before.restore, list(before.changes()))
        return batch

    def _replay(self, outcome: Any) -> Any:
        output, calls = self.steps.effects.apply(outcome)
        self._logged.replay(calls)
        return output

    def save_checkpoint(self, checkpoint: dict[str, Any], *arguments: Any, **options: Any) -> None:
        if self.trained_up_to is not None and "loops" in checkpoint:
            checkpoint[_KEY] = self._place_in_the_data()
        super().save_checkpoint(checkpoint, *arguments, **options)

    def _place_in_the_data(self) -> tuple[int, int, Any]:
        (step, number), trainer = self.trained_up_to, self.trainer
        batches, state = step.first + number + 1, self.train_feed.dealer.state_dict()
        every = trainer.check_val_every_n_epoch
        is_due = every and trainer.enable_validation and (step.epoch + 1) % every == 0
        is_due = is_due and trainer.val_check_batch and batches % trainer.val_check_batch == 0
        if is_due and self.place is self.trained_up_to:
            # A resume leaves out this validation, whose loaders would each have drawn a seed.
            for _ in trainer.num_val_batches:
                torch.empty((), dtype=torch.int64).random_()
            now, state = state["now"][0], self.train_feed.dealer.state_dict()
            self.world.set_generator_state(now)
        is_over = step.is_last and number == len(step) - 1
        return (step.epoch + 1, 0, state) if is_over else (step.epoch, batches, state)

    def load_checkpoint(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(*arguments, **options)
        if self.trainer.state.fn == "fit" and "loops" in checkpoint:
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            is_over = progress["is_last_batch"]
            stock = (
                checkpoint["epoch"] + is_over,
                progress["current"]["processed"] * (not is_over),
                None,
            )
            self.restored = checkpoint.get(_KEY, stock)
        return checkpoint
