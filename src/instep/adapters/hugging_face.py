"""transformers' `Trainer`, and through it those of TRL and sentence-transformers."""

import linecache
import re
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import DistributedType
from torch import nn

import instep
from instep.adapters.hugging_face_feed import Feed, Place
from instep.adapters.hugging_face_stopping import Agreeing, whole_checkpoint
from instep.adapters.steps import (
    Steps,
    accumulation,
    fresh,
    mix_in,
    noting_signals,
    refusal,
)

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object

_OWN_FILE = "instep_state.pth"
_GENERATING: tuple[str, ...] = ("GRPOTrainer", "RLOOTrainer", "PPOTrainer", "OnlineDPOTrainer")
_GENERATING += ("AsyncGRPOTrainer", "DistillationTrainer")
#: How the libraries' own tallies add up, so that no trial has to find it out.
_RULES: dict[tuple[str, ...], str] = {
    ("trainer", "_metrics"): "append",
    ("trainer", "_metrics", "train", "num_tokens"): "own",
    ("trainer", "_metrics", "eval", "num_tokens"): "own",
    ("trainer", "_total_train_tokens"): "sum",
    ("trainer", "accum_loss_components"): "sum",
}
_saves = Counter[tuple[int, int]]()


@dataclass
class _Prepared:
    exact: bool
    world: instep.World
    steps: Any = None
    #: The model's torchmetrics, if the script has imported that library.
    metrics: Any = None
    feed: Any = None
    signals: list[int] = field(default_factory=list)
    #: Those outside the training.
    evaluations: int = 0
    #: The calls of `log` that the running micro-batch has made.
    logged: list[Any] | None = None
    #: What a checkpoint says of the place in the data, until the training has gone on from there.
    restored: dict[str, Any] | None = None


def prepare(trainer: Any, global_batch: int | None, exact: bool) -> None:
    _refuse_what_cannot_work(trainer)
    args = trainer.args
    world = instep.init(None, exact=exact, device=args.device)
    args.output_dir = world.broadcast(args.output_dir)  # Its name may hold the time.
    if trainer.train_dataset is not None:
        setting = "gradient_accumulation_steps"
        count = accumulation(
            world, getattr(args, setting), args.train_batch_size, global_batch, setting
        )
        setattr(args, setting, count)
    is_sentences = any(k.__module__.startswith("sentence_transformers") for k in type(args).__mro__)
    if is_sentences and args.parallel_mode.value == "distributed":
        # Under a launcher it has turned this on, and kept no record of what the script had said.
        args.dataloader_drop_last = _script_says(r"(?m)^[^#\n]*dataloader_drop_last\W+[Tt]rue")
    for loss in _losses_of(trainer.loss) if is_sentences else ():
        if getattr(loss, "gather_across_devices", False):  # In one process it does nothing.
            loss.gather_across_devices = False
    mix_in(trainer, _Dealing)
    trainer.instep = _Prepared(exact, world)
    _believe_it_is_alone(trainer)


def _refuse_what_cannot_work(trainer: Any) -> None:
    args, optimizer = trainer.args, str(trainer.args.optim).lower()
    names = [kind.__name__ for kind in type(trainer).__mro__ if kind.__module__[:4] == "trl."]
    is_split = trainer.is_model_parallel or getattr(args, "parallelism_config", None)
    is_split = is_split or getattr(trainer, "is_distributed_loading_by_transformers", False)
    in_the_pass = "lomo" in optimizer or "layerwise" in optimizer
    generating = next((name for name in _GENERATING if name in names), None)
    sharding = "Leave it out. A model that needs sharding can use instep.shard and instep.Trainer."
    for what, applies, remedy in [
        ("DeepSpeed", trainer.is_deepspeed_enabled, sharding),
        ("FSDP", trainer.is_fsdp_enabled or args.fsdp, sharding),
        ("a model that is split over devices", is_split, sharding),
        (
            "DataParallel",
            args.n_gpu > 1,
            "Start it with instep run or torchrun, or show it one GPU.",
        ),
        ("auto_find_batch_size", args.auto_find_batch_size, "Set the batch size yourself."),
        (f"optim={args.optim}", in_the_pass, "Choose one that updates after the backward pass."),
        (generating, generating, "Write the loop with Engine.map, as examples/grpo.py does."),
    ]:
        if applies:
            raise refusal(str(what), remedy)


def _losses_of(loss: Any) -> Iterator[Any]:
    return nn.ModuleList(loss.values() if isinstance(loss, dict) else [loss]).modules()


def _script_defines(trainer: Any, method: str) -> bool:
    libraries = ("transformers.", "trl.", "sentence_transformers.", "instep.")
    defining = (kind for kind in type(trainer).__mro__ if method in vars(kind))
    return not all(kind.__module__.startswith(libraries) for kind in defining)


def _script_says(pattern: str) -> bool:
    files = {frame.filename for frame in traceback.extract_stack()}
    own = (name for name in files if "site-packages" not in name and name != __file__)
    texts = ("".join(linecache.getlines(name)) for name in own)
    return any(re.search(pattern, text) for text in (" ".join(sys.argv), *texts))


def _believe_it_is_alone(trainer: Any) -> None:
    """Every `TrainingArguments` sets accelerate's state anew from the launcher's variables."""
    world, args = trainer.instep.world, trainer.args
    for state in (PartialState(), trainer.accelerator.state):
        state.distributed_type, state.num_processes = DistributedType.NO, 1
        state.process_index = world.rank
        state.local_process_index = world.local_rank if args.save_on_each_node else world.rank
    trainer.accelerator.wait_for_everyone = world.barrier
    trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = world.is_main


class _Dealing(_Trainer):
    """Comes before the trainer's own class, whose methods then see only real micro-batches."""

    instep: _Prepared

    @contextmanager
    def _started(self) -> Iterator[None]:
        prepared = self.instep
        if prepared.steps is not None:
            yield
            return
        prepared.world = instep.init(None, exact=prepared.exact, device=self.args.device)
        _believe_it_is_alone(self)
        try:
            yield
        finally:
            prepared.steps = prepared.feed = None

    def _steps(self) -> Steps:
        prepared = self.instep
        if prepared.steps is None:
            others = {
                name: each
                for name, each in vars(self).items()
                if isinstance(each, nn.Module) and name not in ("model", "model_wrapped")
                if all(p.device == prepared.world.device for p in each.parameters())
            }
            modules = {"model": self.model} | others
            prepared.steps = Steps(prepared.world, modules, {"trainer": self} | modules, _RULES)
            if "torchmetrics" in sys.modules:
                calls = import_module("instep.adapters.logged").LoggedCalls
                prepared.metrics = calls(nn.ModuleDict(modules), [])
        return prepared.steps

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        prepared = self.instep
        with self._started(), noting_signals(prepared.signals):
            folder = prepared.world.broadcast(whole_checkpoint(self, resume_from_checkpoint))
            prepared.restored = None
            if isinstance(folder, str) and (saved := Path(folder, _OWN_FILE)).exists():
                prepared.restored = torch.load(saved, weights_only=True)
            self.add_callback(agreeing := Agreeing(self))
            try:
                output = super().train(folder, *arguments, **options)
            finally:
                self.remove_callback(agreeing)
            if self.args.load_best_model_at_end:  # Another host may not see worker 0's files.
                prepared.steps = None
                self._steps()
        return output

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        """A subclass may compute some of its metrics in the main process alone."""
        return self.instep.world.broadcast(super().evaluate(*arguments, **options))

    def hyperparameter_search(self, *arguments: Any, **options: Any) -> Any:
        if self.instep.world.size > 1:
            raise refusal("hyperparameter_search", "Start a job for each trial.")
        return super().hyperparameter_search(*arguments, **options)

    def get_train_dataloader(self) -> Any:
        loader, prepared = super().get_train_dataloader(), self.instep
        if self.is_in_train and prepared.feed is None:
            self._steps()
            prepared.feed = Feed(self, loader, self.args.gradient_accumulation_steps)
            return prepared.feed
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        dataloader.skipped = num_batches
        return dataloader

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        if (first := next(epoch_iterator, None)) is None:
            return [], None
        step = first.step
        places = [first, *islice(epoch_iterator, len(step) - 1)]
        first.feed.tell_accelerate(step, step.is_last)
        first.feed.place = (
            (step.epoch + 1, 0) if step.is_last else (step.epoch, step.first + len(step))
        )
        own, items = super().get_batch_samples(iter(step.own.values()), len(step.own), device)
        step.own = dict(zip(step.own, own, strict=True))
        looked_at: tuple[str, ...] = ()
        if self.args.include_num_input_tokens_seen != "no":
            looked_at = getattr(self.model, "main_input_name", "input_ids"), "attention_mask"
        outlines = {
            number: (
                super(_Dealing, self).floating_point_ops(inputs),
                {k: inputs[k] for k in looked_at if k in inputs},
            )
            for number, inputs in step.own.items()
        }
        gathered = self.instep.world.gather((items if step.own else None, outlines))
        for number, (operations, inputs) in (
            each for _, found in gathered for each in found.items()
        ):
            places[number].operations = operations
            places[number].update(inputs)
        counts = [count for count, _ in gathered if count is not None]
        total = sum(count.cpu() if torch.is_tensor(count) else count for count in counts)
        return places, (total.to(device) if torch.is_tensor(total) else total) if counts else None

    def floating_point_ops(self, inputs: Any) -> Any:
        return (
            inputs.operations if isinstance(inputs, Place) else super().floating_point_ops(inputs)
        )

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(inputs, Place):
            return super().training_step(model, inputs, *arguments, **options)
        plain, step = super().training_step, inputs.step

        def run(number: int) -> tuple[Any, Any]:
            self.accelerator.sync_gradients = number == len(step) - 1
            with self._noting_logs() as logged:
                loss = plain(model, fresh(step[number]), *arguments, **options)
            return loss, (loss, logged)

        if not inputs.number:
            # As the trainer's own method does, on a worker that has no micro-batch too.
            for each in (model, self.optimizer):
                if callable(getattr(each, "train", None)):
                    each.train()
            wrapper = "training_step" if _script_defines(self, "training_step") else None
            outcomes = self._steps().train(self.state.global_step, step, run, wrapper)
            inputs.shared["outcomes"] = outcomes
            self.accelerator.sync_gradients = len(step) == 1
        return self._apply(inputs)

    @contextmanager
    def _noting_logs(self) -> Iterator[tuple[list[Any], list[Any]]]:
        self.instep.logged = logged = list[Any]()
        metrics = self.instep.metrics
        try:
            with metrics.recording(None, None) if metrics else nullcontext([]) as calls:
                yield logged, calls
        finally:
            self.instep.logged = None

    def log(self, *arguments: Any, **options: Any) -> None:
        if self.instep.logged is None:
            super().log(*arguments, **options)
        else:
            self.instep.logged.append((arguments, options))

    def _apply(self, place: Place) -> Any:
        outcome = place.shared["outcomes"][place.number]
        result, (logged, calls) = self._steps().effects.apply(outcome)
        if calls:
            self.instep.metrics.replay(calls)
        if hasattr(self, "_total_train_tokens") and hasattr(self, "_metrics"):
            mode = "train" if self.model.training else "eval"
            self._metrics[mode]["num_tokens"] = [self._total_train_tokens]
        for arguments, options in logged:
            self.log(*arguments, **options)
        return result

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        with self._started():
            at_once = self._steps().evaluated_at_once()
            if _script_defines(self, "evaluation_loop"):
                # The script's own loop needs real batches, so every worker evaluates them all.
                return super().evaluation_loop(dataloader, *arguments, **options)
            self.instep.evaluations += not self.is_in_train
            feed = Feed(self, dataloader, at_once)
            feed.set_epoch(0 if self.is_in_train else self.instep.evaluations)
            # The worker that has the logits reduces them, before they are sent.
            self.preprocess_logits_for_metrics = None
            try:
                return super().evaluation_loop(feed, *arguments, **options)
            finally:
                self.preprocess_logits_for_metrics = feed.reduce_logits

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(inputs, Place):
            return super().prediction_step(model, inputs, *arguments, **options)
        plain, step, feed = super().prediction_step, inputs.step, inputs.feed

        def run(number: int) -> tuple[Any, Any]:
            feed.tell_accelerate(step, step.is_last and number == len(step) - 1)
            with self._noting_logs() as logged:
                loss, logits, labels = plain(model, fresh(step[number]), *arguments, **options)
            if feed.reduce_logits and logits is not None:
                logits = feed.reduce_logits(logits, labels)
            wanted = dict(step[number]) if "inputs" in self.args.include_for_metrics else {}
            return loss, (((loss, logits, labels), wanted), logged)

        if not inputs.number:
            inputs.shared["outcomes"] = self._steps().evaluate(self.state.global_step, step, run)
        feed.tell_accelerate(step, step.is_last and inputs.number == len(step) - 1)
        predicted, wanted = self._apply(inputs)
        inputs.clear()
        inputs.update(wanted)
        return predicted

    def save_model(self, output_dir: Any = None, *arguments: Any, **options: Any) -> None:
        """The others wait for worker 0. It waits for nobody, so it may also call this alone."""
        # The folder's name may differ between workers, so the call is known by its place.
        world, place = self.instep.world, (self.state.global_step, sys._getframe(1).f_lineno)
        if self.args.should_save:
            super().save_model(output_dir, *arguments, **options)
        if world.size > 1:
            _saves[place] += 1
            store, key = dist.group.WORLD.get_group_store(), f"saved {_saves[place]} at {place}"  # type: ignore[union-attr]
            store.set(key, "") if world.is_main else store.wait([key], timedelta(hours=1))

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:  # A trainer that is alone writes one file, whatever its rank.
            super()._save_rng_state(output_dir)
            if (feed := self.instep.feed) is not None:
                place = {"epoch": feed.place[0], "batches": feed.place[1]}
                torch.save(
                    place | {"dealer": feed.dealer.state_dict()}, Path(output_dir, _OWN_FILE)
                )
