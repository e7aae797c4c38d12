"""A small language model with all that sharding could get wrong.

python -m tests.transformer RUN_DIR, with the flags of `tests.exact_model`
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import instep
from tests import exact_model

WORDS, WIDTH, LENGTH = 23, 12, 9


class Block(nn.TransformerEncoderLayer):
    def __init__(self, dropout):
        # With ReLU, torch would evaluate a whole model by a fused kernel that rounds otherwise.
        super().__init__(WIDTH, 2, 19, dropout, F.silu, batch_first=True, norm_first=True)


class Transformer(nn.Module):
    """Tied weights, a scalar, and a parameter with fewer rows than there are workers."""

    def __init__(self, dropout=0.2, recompute=None):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.places = nn.Parameter(torch.empty(1, LENGTH, WIDTH))
        self.scale = nn.Parameter(torch.empty(()))
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight, self.recompute = self.embedding.weight, recompute
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.places, std=0.1)
        nn.init.constant_(self.scale, 0.5)

    def features(self, tokens):
        hidden = self.embedding(tokens) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, hidden.device, hidden.dtype)
        for block in self.blocks:
            if self.recompute and self.training:
                hidden = checkpoint(
                    block, hidden, mask, use_reentrant=self.recompute == "reentrant"
                )
            else:
                hidden = block(hidden, mask)
        return hidden

    def forward(self, tokens):
        return self.head(self.features(tokens)) * self.scale


def sentences(count=47):
    """Of uneven lengths. The second has no label at all."""
    generator = torch.Generator().manual_seed(count)
    tokens = torch.randint(WORDS, (count, LENGTH), generator=generator)
    lengths = torch.randint(1, LENGTH + 1, (count, 1), generator=generator)
    lengths[1] = 0
    return TensorDataset(
        tokens, ((tokens * 7 + 1) % WORDS).where(torch.arange(LENGTH) < lengths, -100)
    )


def plain_loss(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def loss_fn(model, batch):
    return {"loss": instep.Mean(plain_loss(model, batch), (batch[1] != -100).sum())}


def train(world, run_dir, epochs=2, processes=0, after_step=None, layout=(), steps=None, **options):
    """47 sentences in batches of 14 make 4 steps an epoch, of 7, 7, 7 and 3 micro-batches.

    `layout` has the arguments of `shard`, or is None for a whole model.
    """
    model = Transformer(recompute=options.pop("recompute", None))
    if layout is not None:
        instep.shard(world, model, **{"units": [Block], **dict(layout)})
    optimizer = torch.optim.AdamW(model.to(world.device).parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
    loader = instep.Loader(sentences(), 14, micro_batch=2, shuffle=True, num_workers=processes)
    options |= {"state": {"scheduler": scheduler}, "run_dir": run_dir, "progress": False}
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, **options)
    for epoch in trainer.epochs(epochs, steps=steps):
        for batch in epoch:
            trainer.backward(batch)
            trainer.log(norm=trainer.clip_grad_norm(0.5))
            trainer.update()
            scheduler.step()
            if after_step:
                after_step(trainer)
        if not steps:
            trainer.evaluate(loss_fn, instep.Loader(sentences(11), 4, micro_batch=2))
    return instep.fingerprint(model)


if __name__ == "__main__":
    exact_model.main(train)
