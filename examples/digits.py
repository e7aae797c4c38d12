"""A classifier of handwritten digits, from the 1,797 that scikit-learn ships.

instep run -w 2 examples/digits.py [RUN_DIR]
"""

import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import instep


def loss_fn(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def metrics(model, batch):
    images, labels = batch
    return {"accuracy": model(images).argmax(1) == labels}


world = instep.init(seed=0, exact=True)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
train_set, test_set = random_split(TensorDataset(images, torch.tensor(digits.target)), [1437, 360])

model = nn.Sequential(
    nn.Conv2d(1, 32, 3),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dropout(0.2),
    nn.Linear(1152, 10),
).to(world.device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
loader = instep.Loader(train_set, global_batch=64, micro_batch=16, shuffle=True)
run_dir = sys.argv[1] if sys.argv[1:] else None
trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, run_dir=run_dir)

for epoch in trainer.epochs(10):
    for batch in epoch:
        trainer.step(batch)
    accuracy = trainer.evaluate(metrics, instep.Loader(test_set, global_batch=120))["accuracy"]
    world.print(f"epoch {epoch.index + 1}: accuracy {accuracy:.1%}")
world.print("fingerprint", instep.fingerprint(model))
