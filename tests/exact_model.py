"""A training with everything that usually depends on the number of workers.

python -m tests.exact_model RUN_DIR [--epochs E] [--pause SECONDS] [--checkpoint-every STEPS]
"""

import argparse
import os
import random
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

import instep


class Augmented(Dataset):
    def __init__(self, length):
        generator = torch.Generator().manual_seed(length)
        self.images = torch.randn(length, 2, 6, 6, generator=generator)
        self.labels = torch.randint(4, (length,), generator=generator)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index] * np.random.uniform(0.8, 1.2) + 0.1 * torch.randn(2, 6, 6)
        return image.flip(-1) if random.random() < 0.5 else image, self.labels[index]


def make_model():
    return nn.Sequential(
        nn.Conv2d(2, 5, 3),
        nn.BatchNorm2d(5),
        nn.ReLU(),
        nn.Dropout(0.3),
        nn.Flatten(),
        nn.Linear(80, 4),
    )


def loss_fn(model, batch):
    logits = model(batch[0])
    return {"loss": F.cross_entropy(logits, batch[1]), "spread": logits.std(1)}


def train(world, run_dir, epochs=3, processes=0, after_step=None, **options):
    """103 samples in batches of 30 make 4 steps an epoch, of 8, 8, 8 and 4 micro-batches."""
    model = make_model().to(world.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    # np.cos leaves NumPy scalars in the optimizer, as users' schedules do.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 + np.cos(step / 5) / 2)
    each_epoch = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD([torch.ones(1)], 1.0), 0.5)
    each_epoch.optimizer.step()
    tally = {"drawn": 0.0}
    loader = instep.Loader(Augmented(103), 30, micro_batch=4, shuffle=True, num_workers=processes)
    state = {"scheduler": scheduler, "each epoch": each_epoch, "tally": tally}
    trainer = instep.Trainer(
        world,
        model,
        optimizer,
        loss_fn,
        loader,
        state=state,
        run_dir=run_dir,
        progress=False,
        **options,
    )
    for epoch in trainer.epochs(epochs):
        for batch in epoch:
            trainer.step(batch)
            scheduler.step()
            tally["drawn"] += random.random() + np.random.rand() + torch.rand(1).item()
            trainer.log(lr=scheduler.get_last_lr()[0], **tally)
            if after_step:
                after_step(trainer)
        each_epoch.step()
        trainer.log(epochs_closed=each_epoch.last_epoch)
        trainer.evaluate(loss_fn, instep.Loader(Augmented(23), 5))
    return instep.fingerprint(model)


def main(train=train):
    parser = argparse.ArgumentParser()
    parser.add_argument("run_dir")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--processes", type=int, default=0)
    parser.add_argument("--pause", type=float, default=0)
    parser.add_argument("--checkpoint-every", type=int)
    parser.add_argument("--timeout", type=float, default=600)
    parser.add_argument("--hurry", help="a file whose existence ends the pauses")
    args = parser.parse_args()
    world = instep.init(exact=True, timeout=args.timeout)
    print(
        f"worker {world.rank} of {world.size} on {len(world.hosts)} hosts has pid {os.getpid()}\n",
        end="",
        flush=True,
    )

    def after_step(trainer):
        if world.local_rank == 0:
            print(f"step {trainer.steps} on {world.size} workers\n", end="", flush=True)
        if not (args.hurry and os.path.exists(args.hurry)):
            time.sleep(args.pause)

    options = {"checkpoint_every": args.checkpoint_every}
    world.print(
        "fingerprint",
        train(world, args.run_dir, args.epochs, args.processes, after_step, **options),
    )


if __name__ == "__main__":
    main()
