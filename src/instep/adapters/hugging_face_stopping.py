"""Where the workers of transformers' `Trainer` stop together, and where they go on."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from instep.adapters.steps import STOPPED

_LAST_FILE = "trainer_state.json"
_DECISIONS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate")


class Agreeing(TrainerCallback):
    """The last callback. What any worker has decided, all do."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._is_stopping = trainer, False

    def on_train_begin(self, *_: Any, optimizer: Any = None, **__: Any) -> None:
        self._trainer.instep.steps.begin_training(getattr(optimizer, "optimizer", optimizer))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # After an epoch's last step a resume would leave out its evaluation and its hooks.
        self._save_if_signalled(args, control, may_stop=self._trainer.instep.feed.place[1] > 0)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._save_if_signalled(args, control, may_stop=True)

    def _save_if_signalled(self, args: Any, control: Any, may_stop: bool) -> None:
        self._is_stopping = self._agree(control, bool(self._trainer.instep.signals)) and may_stop
        if self._is_stopping:
            control.should_save, args.save_only_model = True, False

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._agree(control, False)
        control.should_save |= self._is_stopping

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._agree(control, False)  # By then worker 0 has written all of it.
        if self._is_stopping and not control.should_training_stop:
            self._trainer.instep.world.note(f"saved at step {state.global_step}, after a signal.")
            raise SystemExit(STOPPED)

    def _agree(self, control: Any, is_signalled: bool) -> bool:
        mine = [*(getattr(control, name) for name in _DECISIONS), is_signalled]
        *decisions, is_signalled = map(
            any, zip(*self._trainer.instep.world.gather(mine), strict=True)
        )
        vars(control).update(zip(_DECISIONS, decisions, strict=True))
        return is_signalled


def whole_checkpoint(trainer: Any, wanted: Any) -> Any:
    """The one asked for, or the newest before it if a kill has left it half written."""

    def is_whole(folder: Path) -> bool:
        with suppress(OSError, ValueError):
            return bool(json.loads((folder / _LAST_FILE).read_bytes()))
        return False

    def step_of(folder: Path) -> int:
        number = folder.name.removeprefix("checkpoint-")
        return int(number) if number.isdecimal() else -1

    if not wanted or (wanted is not True and is_whole(Path(wanted))):
        return wanted and os.fspath(wanted)
    above = Path(trainer.args.output_dir) if wanted is True else Path(wanted).parent
    found = [each for each in above.glob("checkpoint-*") if step_of(each) >= 0 and is_whole(each)]
    if wanted is not True:
        found = [
            each
            for each in found
            if Path(wanted).exists() and step_of(each) < step_of(Path(wanted))
        ]
    return str(max(found, key=step_of)) if found else wanted
