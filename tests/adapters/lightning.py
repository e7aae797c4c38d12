"""A Lightning script as people write it. `prepare` is its one further line.

python -m tests.adapters.lightning [--resume] [--pause SECONDS]
"""

import argparse
import logging
import os
import random
import time
import warnings
from collections import Counter
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import callbacks, loggers
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import instep


def points(count):
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(count, 6, generator=generator)
    return TensorDataset(x, (x[:, :3] + torch.randn(count, 3, generator=generator)).argmax(1))


class Rows(IterableDataset):
    def __iter__(self):
        rows = list(points(53))
        return iter(rows if get_worker_info() is None else random.sample(rows, len(rows)))


class Classifier(L.LightningModule):
    def __init__(self, dropout):
        super().__init__()
        layers = [nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout)]
        self.net = nn.Sequential(*layers, nn.Linear(8, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        kinds = (torchmetrics.F1Score, torchmetrics.Precision, torchmetrics.AUROC)
        self.scores = torchmetrics.MetricCollection([k("multiclass", num_classes=3) for k in kinds])
        self.margins, self.rows, self.scale = [], 0, 1.0

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0] * self.scale)
        loss = F.cross_entropy(logits, batch[1], torch.tensor([0.3, 1.0, 4.0]))
        self.accuracy(logits, batch[1])
        self.log("loss", loss, on_epoch=True)
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.log("number", float(batch_idx + 100 * self.trainer.is_last_batch))
        is_skipped = batch_idx == 6 and self.skips
        return None if is_skipped else {"loss": loss, "top": logits.max().detach()}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self.net(batch[0])
        self.log(
            "held_out", F.cross_entropy(logits, batch[1]), add_dataloader_idx=dataloader_idx > 0
        )
        if not dataloader_idx:
            self.scores.update(logits, batch[1])
            self.margins.append(logits.std(1))
            self.rows += len(logits)

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.compute() | {"rows": float(self.rows)})
        self.log("median", torch.cat(self.margins).median())
        self.scores.reset()
        self.margins.clear()
        self.rows = 0

    def test_step(self, batch):
        self.log("right", (self.net(batch[0]).argmax(1) == batch[1]).double().mean())

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.7)
        return [optimizer], [{"scheduler": plateau, "monitor": "held_out"}]


class WithHooks(Classifier):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0].clamp(-1, 1), batch[1]

    def on_train_batch_start(self, batch, batch_idx):
        self.scale = 1 + batch_idx / 10

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("top", outputs.get("top", 0) + batch[0].sum(), on_epoch=True)

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.net[0].weight.grad.norm())

    def on_train_epoch_end(self):
        self.log("first", next(iter(self.trainer.val_dataloaders[0]))[0].sum())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        steps = self.trainer.estimated_stepping_batches
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]


class Untidy(Classifier):
    """What else real modules do."""

    def prepare_data(self):
        self.classes = 3

    def on_validation_start(self):
        self.made_late = {"inputs": torchmetrics.SumMetric()}

    def setup(self, stage):
        assert self.classes and (stage != "fit" or self.trainer.estimated_stepping_batches)
        self.by_loader, self.by_row, self.long = [[], []], dict.fromkeys(range(-990, 0)), [0] * 4090
        self.running = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        labels = batch.pop()
        self.running.update(len(labels))
        self.log("running", self.running.compute())
        self.logger.log_metrics({"direct": batch_idx}, self.global_step)
        self.by_row[batch_idx, self.current_epoch] = labels
        self.long.append(batch_idx)
        return F.cross_entropy(self.net(batch[0]), labels)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.by_loader[dataloader_idx].append(batch_idx)
        self.made_late["inputs"].update(batch[0])

    def predict_step(self, batch):
        return Counter(batch[1].tolist())

    def on_validation_epoch_end(self):
        kept = [*self.by_loader[0], *self.by_loader[1], len(self.by_row), *self.long[-20:]]
        self.log("kept", float(sum(place * each for place, each in enumerate(kept))))
        (local := torchmetrics.SumMetric()).update(1.0)
        self.log("local", local.compute() + self.made_late["inputs"].compute())

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            torch.randn(3)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Cosine(Classifier):
    configure_optimizers = WithHooks.configure_optimizers


class Masking(Cosine):
    def backward(self, loss):
        loss.backward()
        self.net[0].weight.grad[::2] = 0


class Memory(loggers.Logger):
    name = version = "memory"

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        self.rows.append(metrics | {"step": step})


def make(kind, folder, dropout=0.0, more=(), **options):
    """The trainer, and the arguments of its `fit`."""
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    L.seed_everything(5, workers=kind == "shuffling stream", verbose=False)
    models = {"hooks": WithHooks, "plateau": Classifier, "untidy": Untidy, "averaged": Untidy}
    model = (models | {"masking": Masking}).get(kind, Cosine)(dropout)
    model.skips = kind != "every batch"
    loader = DataLoader(points(53), 3, shuffle=kind != "in order")
    if kind == "own generator":
        generator = torch.Generator().manual_seed(1)
        loader = DataLoader(points(54), 3, shuffle=True, generator=generator, num_workers=1)
    if kind == "stream":
        loader, options = DataLoader(Rows(), 3), {"max_steps": 12, "max_epochs": -1} | options
    if kind == "shuffling stream":
        loader = DataLoader(Rows(), 3, num_workers=1)
    if kind == "untidy":
        more = [callbacks.GradientAccumulationScheduler({0: 4, 1: 3})]
        options = {"accumulate_grad_batches": 1}
    if kind == "averaged":
        more = [callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, device=None)]
    if kind == "limited":
        options = {"limit_train_batches": 13, "limit_val_batches": 3, "val_check_interval": 10}
    saving = callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2)
    used = [saving, callbacks.LearningRateMonitor(), *more]
    if kind == "plateau":
        used += [
            callbacks.EarlyStopping("held_out", patience=2),
            callbacks.ModelCheckpoint(folder, "best", "held_out"),
        ]
        options |= {"max_epochs": 20}
    options = {"max_epochs": 3, "accumulate_grad_batches": 5, "gradient_clip_val": 0.5} | options
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    trainer = L.Trainer(accelerator="cpu", logger=Memory(), callbacks=used, **quiet, **options)
    return trainer, (model, loader, [DataLoader(points(21), 4), DataLoader(points(7), 2)])


class Pausing(callbacks.Timer):
    def __init__(self, seconds):
        super().__init__()
        self._seconds = seconds

    def on_before_optimizer_step(self, trainer, *_):
        print(f"worker {trainer.global_rank} of step {trainer.global_step} has pid {os.getpid()}")
        time.sleep(self._seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--pause", type=float, default=0)
    given = parser.parse_args()
    trainer, arguments = make("cosine", "run", 0.2, [Pausing(given.pause)])
    instep.prepare(trainer, exact=True).fit(*arguments, ckpt_path="last" if given.resume else None)
    if trainer.is_global_zero:
        Path("fingerprint").write_text(instep.fingerprint(arguments[0]))
