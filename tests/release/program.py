"""A script that uses the public names of release 4b6566c alone, and every part of a checkpoint.

python -m tests.release.program MODE RUN_DIR STEPS

It computes in float64 and draws only uniform numbers, so other processors agree to rounding.
"""

import random
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import RandomSampler

import instep

MODES = {
    "plain": instep.AllReduce(),
    "exact": instep.AllReduce(),
    "compressed": instep.AllReduce("int8"),
    "diloco": instep.DiLoCo(3, compress="bf16"),
}


def uniform(*shape):
    return torch.rand(shape, dtype=torch.float64) - 0.5


def train(mode, run_dir, steps):
    world = instep.init(seed=3, exact=mode == "exact")
    data = [(uniform(5), label % 3) for label in range(27)]
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.BatchNorm1d(6), nn.Linear(6, 3)).double()
    for parameter in model.parameters():
        parameter.data.copy_(uniform(*parameter.shape))
    model[0].requires_grad_(False)
    temperature = nn.Parameter(torch.ones((), dtype=torch.float64))
    optimizer = torch.optim.AdamW([*model[2:].parameters(), temperature], lr=0.02)
    tally = {"drawn": 0.0}

    def loss_fn(model, batch):
        inputs, labels = batch
        logits = model(inputs + 0.1 * uniform(*inputs.shape)) * temperature
        return {"loss": F.cross_entropy(logits, labels), "largest": logits.amax(1)}

    sampler = RandomSampler(data, generator=torch.Generator().manual_seed(1))
    loader = instep.Loader(data, 9, micro_batch=3, sampler=sampler)
    options = {"sync": MODES[mode], "run_dir": run_dir, "config": {"mode": mode}}
    trainer = instep.Trainer(
        world, model, optimizer, loss_fn, loader, state={"tally": tally}, progress=False, **options
    )
    for epoch in trainer.epochs(9, steps=steps):
        for batch in epoch:
            trainer.backward(batch)
            norm = trainer.clip_grad_norm(0.5)
            trainer.update()
            optimizer.param_groups[0]["lr"] *= 0.9
            tally["drawn"] += random.random() + np.random.rand() + uniform(1).item()
            trainer.log(norm=norm, **tally)
            if trainer.steps == 2:
                model[0].requires_grad_(True)
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
            if trainer.steps % 3 == 0:
                trainer.evaluate(loss_fn, instep.Loader(data, 8))


if __name__ == "__main__":
    print(f"running {instep.__file__}\n", end="")
    for mode in sys.argv[1].split(","):
        train(mode, f"{sys.argv[2]}/{mode}", int(sys.argv[3]))
