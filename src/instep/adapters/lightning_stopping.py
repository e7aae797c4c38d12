"""Where the workers of Lightning's `Trainer` stop together, and where they go on."""

from contextlib import ExitStack
from importlib import import_module
from itertools import count
from typing import Any

from instep.adapters.steps import STOPPED, noting_signals


class Agreeing:
    """A callback. What any worker has decided, all do."""

    def on_train_start(self, trainer: Any, _: Any) -> None:
        restored, loop = trainer.strategy.restored, trainer.fit_loop.epoch_loop
        if restored and not restored[1] and loop.restarted_on_train_batch_end:
            # Lightning starts the next epoch's count only once this has reached a stream's length.
            loop.batch_progress.current.completed = trainer.num_training_batches
        if restored and not restored[1] and trainer.fit_loop.restarted_on_epoch_start:
            loop.batch_progress.reset_on_run()  # It still has the count of the epoch before.
        self._signals: list[int] = []
        self._handling = ExitStack()
        self._handling.enter_context(noting_signals(self._signals))

    def on_train_end(self, *_: Any) -> None:
        self._handling.close()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        step, number = trainer.strategy.place
        if number == len(step) - 1:
            # After an epoch's last batch a resume would leave out its validation and its hooks.
            self._agree(trainer, may_stop=not step.is_last)

    def on_train_epoch_start(self, trainer: Any, _: Any) -> None:
        self._agree(trainer, may_stop=trainer.strategy.trained_up_to is not None)

    def _agree(self, trainer: Any, may_stop: bool) -> None:
        world = trainer.strategy.world
        decided = world.gather((trainer.should_stop, bool(self._signals)))
        trainer.should_stop, is_signalled = map(any, zip(*decided, strict=True))
        if is_signalled and may_stop:
            trainer.save_checkpoint(path := world.broadcast(_path_of_the_last(trainer)))
            world.note(f"saved at step {trainer.global_step}, after a signal: ckpt_path={path!r}")
            raise SystemExit(STOPPED)


def _path_of_the_last(trainer: Any) -> str:
    """A name that `ckpt_path="last"` finds, and that no other run's file has."""
    callback = trainer.checkpoint_callback
    if own := getattr(callback, "last_model_path", None):
        return own
    folder = getattr(callback, "dirpath", None) or trainer.default_root_dir
    files = import_module("fsspec").url_to_fs(str(folder))[0]
    names = (f"{folder}/last{f'-v{version}' * (version > 0)}.ckpt" for version in count())
    return next(name for name in names if not files.exists(name))
