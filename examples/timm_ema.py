"""A timm model with a moving average of its weights and early stopping. Both survive a restart.

instep run -w 2 examples/timm_ema.py runs/timm      (needs timm and scikit-learn)
"""

import argparse
import math
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from timm.utils import ModelEmaV3
from torch.utils.data import TensorDataset, random_split

import instep


def loss_fn(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def metrics(model, batch):
    images, labels = batch
    logits = model(images)
    return {"loss": F.cross_entropy(logits, labels), "accuracy": logits.argmax(1) == labels}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="resnet10t")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--patience", type=int, default=3, help="epochs without a better loss")
    args = parser.parse_args(argv)

    world = instep.init(seed=0)
    digits = load_digits()
    images = F.interpolate(torch.tensor(digits.images).float()[:, None] / 16, 32, mode="bilinear")
    train_set, held_out = random_split(
        TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2]
    )
    loader = instep.Loader(train_set, global_batch=64, micro_batch=32, shuffle=True)
    validation = instep.Loader(held_out, global_batch=120)

    model = timm.create_model(args.model, in_chans=1, num_classes=10).to(world.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    ema, best = ModelEmaV3(model, decay=0.9), {"loss": math.inf, "epoch": 0}
    state = {"ema": ema, "best": best}
    trainer = instep.Trainer(
        world, model, optimizer, loss_fn, loader, state=state, run_dir=args.out
    )

    for epoch in trainer.epochs(args.epochs):
        for batch in epoch:
            trainer.step(batch)
            ema.update(model)
        means = trainer.evaluate(metrics, validation, model=ema.module)
        world.print(f"epoch {epoch.index + 1}: loss {means['loss']:.4f}, {means['accuracy']:.1%}")
        # The means are equal on every worker, so all take the same branch.
        if means["loss"] < best["loss"] - 0.01:
            best.update(loss=means["loss"], epoch=epoch.index)
            if world.is_main:
                torch.save(ema.module.state_dict(), args.out / "best-ema.pt")
        elif epoch.index - best["epoch"] >= args.patience:
            trainer.finish()


if __name__ == "__main__":
    main()
