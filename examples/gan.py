"""A GAN that learns a ring of points: two losses and two optimizers on each batch.

instep run -w 2 examples/gan.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import instep

NOISE, RADIUS = 8, 2


def network(inputs, outputs):
    hidden = [nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def fakes(model, like):
    # Drawn under the micro-batch's seed, so the noise does not depend on the workers.
    return model.generator(torch.randn(len(like), NOISE, device=like.device))


def critic_loss(model, batch):
    (real,) = batch
    fake = fakes(model, real).detach()
    return (F.softplus(-model.critic(real)) + F.softplus(model.critic(fake))).mean()


def generator_loss(model, batch):
    return F.softplus(-model.critic(fakes(model, batch[0]))).mean()


def distance(model, batch):
    return {"distance": (fakes(model, batch[0]).norm(dim=1) - RADIUS).abs()}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--out")
    args = parser.parse_args(argv)

    world = instep.init(seed=0, exact=True)
    ring = TensorDataset(RADIUS * F.normalize(torch.randn(4096, 2)))
    model = nn.ModuleDict({"generator": network(NOISE, 2), "critic": network(2, 1)})
    model.to(world.device)
    for_generator, for_critic = optimizers = [
        torch.optim.Adam(part.parameters(), 0.001, (0.5, 0.999)) for part in model.values()
    ]
    loader = instep.Loader(ring, global_batch=128, micro_batch=64, shuffle=True)
    trainer = instep.Trainer(world, model, optimizers, critic_loss, loader, run_dir=args.out)

    for epoch in trainer.epochs(args.epochs):
        for batch in epoch:
            trainer.step(batch, loss_fn=critic_loss, optimizer=for_critic)
            trainer.step(batch, loss_fn=generator_loss, optimizer=for_generator)
    mean = trainer.evaluate(distance, loader)["distance"]
    world.print(f"generated points lie {mean:.2f} from a ring of radius {RADIUS}, on average")


if __name__ == "__main__":
    main()
