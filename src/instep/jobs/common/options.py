"""The TRAINING flags, as a job gets them. None stands for the job's own default."""

from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Options:
    job: str
    #: The run's folder if `out` is not given.
    new_folder: Path = Path("runs/new")
    data: Path | None = None
    out: str | Path | None = None
    epochs: int | None = None
    steps: int | None = None
    lr: float | None = None
    momentum: float | None = None
    seed: int = 0
    global_batch: int | None = None
    batch_size: int | None = None
    micro_batch: int | None = None
    exact: bool = False
    sync: str | None = None
    sync_every: int | Literal["epoch"] | None = None
    per_host: bool = False
    compress: str | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    compile: bool = False
    capture: bool | None = None
    device: str | None = None
    checkpoint_every: int | timedelta | None = None
    keep: int = 3
    keep_every: int | None = None
    keep_best: str | None = None
    override_lr: bool = False
    progress: bool = True
    tensorboard: bool = False
    samples: int | None = None
    model: str = "resnet18"
    pretrained: bool = False
    image_size: int | None = None
    skip_unreadable: bool = False

    def with_defaults(self, **defaults: Any) -> "Options":
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})
