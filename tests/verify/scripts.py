"""Scripts for `instep verify`, each as its changes to one template."""

from textwrap import dedent, indent

TEMPLATE = """\
import copy, random
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
import instep

{before_init}
world = instep.init(seed=1)
x, y = torch.randn(96, 6), torch.randint(3, (96,))
data, options, loading = TensorDataset(x, y), {{}}, {{"micro_batch": 4}}
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))
{model}
optimizer = torch.optim.AdamW(model.parameters(), 0.01)

def loss_fn(model, batch):
    x, y = batch
{loss}

{set_up}
loader = instep.Loader(data, 12, shuffle=True, **loading)
trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, run_dir="runs/a", **options)
running = 0.0
for epoch in trainer.epochs(5):
{top}
    for batch in epoch:
        running += trainer.step(batch).item()
{after_step}
{after_epoch}
"""
_DEPTHS = {"loss": 1, "top": 1, "after_step": 2, "after_epoch": 1}


def script(**parts):
    names = ("before_init", "model", "set_up", *_DEPTHS)
    parts = dict.fromkeys(names, "") | {"loss": "return F.cross_entropy(model(x), y)"} | parts
    return TEMPLATE.format(
        **{k: indent(dedent(v).strip(), "    " * _DEPTHS.get(k, 0)) for k, v in parts.items()}
    )


PADDED = "y[torch.rand(96) < 0.25] = -100\nloading = {}"
CONTRAST = """
    logits = F.normalize(model(x)) @ F.normalize(model(x)).T * 5
    return F.cross_entropy(logits, torch.arange(len(x)))
"""
GLOBAL = """
    def contrast(model, rows):
        return F.cross_entropy(rows[0] @ rows[1].T, torch.arange(len(rows[0])))
    loss_fn = instep.GlobalLoss(loss_fn, contrast)
"""
TEACHER = "teacher = copy.deepcopy(model).eval().requires_grad_(False)"
DISTIL = "return F.cross_entropy(model(x), y) + F.mse_loss(model(x), teacher(x))"
AVERAGE = """
    for ours, theirs in zip(teacher.parameters(), model.parameters()):
        ours.lerp_(theirs.detach(), 0.1)
"""
SCHEDULER = "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 50)"
COUNTING = """
    model.register_buffer("seen", torch.zeros(3))
    def count(module, inputs, output):
        module.seen += output.detach().softmax(1).sum(0)
    model.register_forward_hook(count)
"""
HALVE = 'optimizer.param_groups[0]["lr"] /= 2'

#: For each, the words that its one finding must have.
FAULTY = {
    "a batch for each worker": (
        script().replace("Loader(data, 12,", "Loader(data, 12 * world.size,"),
        "12 on 1 worker and 24 on 2",
    ),
    "a sum that is stated as a mean": (
        script(loss='return instep.Mean(F.cross_entropy(model(x), y, reduction="sum"), len(x))'),
        "instep.Sum(",
    ),
    "ignored labels with the wrong count": (
        script(set_up=PADDED, loss="return instep.Mean(F.cross_entropy(model(x), y), len(x))"),
        "instep.Mean(",
    ),
    "a small term over the batch, behind a stated count": (
        script(
            loss="""
                logits = model(x)
                balance = 0.001 * logits.softmax(1).mean(0).square().sum()
                return instep.Mean(F.cross_entropy(logits, y) + balance, len(x))
            """
        ),
        "instep.GlobalLoss(",
    ),
    "in-batch negatives behind dropout": (script(loss=CONTRAST), "instep.GlobalLoss("),
    "a root of a mean": (
        script(loss="return F.mse_loss(model(x), x[:, :3]).sqrt()"),
        "instep.GlobalLoss(",
    ),
    "a small term over the batch": (
        script(
            model="model.insert(1, nn.BatchNorm1d(16))",
            loss="""
                logits = model(x + 0.1 * torch.randn_like(x))
                return F.cross_entropy(logits, y) + 0.01 * logits.softmax(1).mean(0).square().sum()
            """,
        ),
        "instep.GlobalLoss(",
    ),
    "rows that mix": (
        script(loss="return model(x), model(x - x.mean(0))", set_up=GLOBAL),
        "from `forward` into `loss`",
    ),
    "a scheduler": (script(set_up=SCHEDULER, after_step="scheduler.step()"), "StepLR"),
    "a teacher": (script(model=TEACHER, loss=DISTIL, after_epoch=AVERAGE), "`teacher`, the Seq"),
    "an average that only evaluation uses": (
        script(model=TEACHER, after_step=AVERAGE),
        'state={"teacher": teacher}',
    ),
    "a counter": (
        script(
            set_up="done = 0",
            loss="return F.cross_entropy(model(x) * (1 + done / 9), y)",
            after_step="done += 1",
        ),
        "`done`, the int at script.py:",
    ),
    "code above the batch loop": (script(top="model[0].weight.data *= 0.9"), "epoch.resumed"),
    "a buffer that accumulates": (script(model=COUNTING), "buffers="),
    "an edit on one worker": (
        script(after_epoch="if world.is_main: model[0].weight.data[0] = 0"),
        "0.weight",
    ),
    "a seed for each worker": (
        script(loss="return F.cross_entropy(model(x + world.rank / 9), y)"),
        "1 worker and 2 have other weights",
    ),
    "data from before init": (
        script(before_init="early = torch.randn(96, 6)", set_up="data = TensorDataset(early, y)"),
        "data sets differ",
    ),
}
SOUND = {
    "dropout": script(),
    "a bare sum": script(loss='return F.cross_entropy(model(x), y, reduction="sum")'),
    "ignored labels": script(set_up=PADDED),
    "a rate that is halved above the batch loop": script(top=HALVE),
    "BatchNorm and no micro_batch": script(
        model="model.insert(1, nn.BatchNorm1d(16))", set_up="loading = {}"
    ),
    "a micro-batch for each worker": script(set_up='loading = {"micro_batch": 12 // world.size}'),
    "a stated sum": script(loss='return instep.Sum(F.cross_entropy(model(x), y, reduction="sum"))'),
    "a stated count": script(
        set_up=PADDED, loss="return instep.Mean(F.cross_entropy(model(x), y), (y >= 0).sum())"
    ),
    "a global loss": script(loss="return model(x), model(x)", set_up=GLOBAL),
    "sampled noise and a regulariser": script(
        loss="""
            steps = torch.randint(1, 9, (len(x), 1))
            noisy = x + torch.distributions.Normal(0.0, 1.0).sample(x.shape) * steps / 9
            penalty = sum(p.square().sum() for p in model.parameters())
            return F.cross_entropy(F.gumbel_softmax(model(noisy)), y) + 1e-3 * penalty
        """
    ),
    "mixup": script(
        loss="""
            share, other = np.random.beta(1, 1), y.roll(1)
            logits = model(share * x + (1 - share) * x.roll(1, 0))
            return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, other)
        """
    ),
    "a saved scheduler and teacher": script(
        model=TEACHER,
        loss=DISTIL,
        set_up=f'{SCHEDULER}\noptions["state"] = {{"scheduler": scheduler, "teacher": teacher}}',
        after_step=AVERAGE,
        after_epoch="scheduler.step()",
    ),
    "guarded code above the batch loop": script(top=f"if not epoch.resumed: {HALVE}"),
    "a rule for a buffer": script(model=COUNTING, set_up='options["buffers"] = {"seen": "sum"}'),
    "local SGD": script(set_up='options["sync"] = instep.LocalSGD(3)'),
    "SyncBatchNorm": script(model="model.insert(1, nn.SyncBatchNorm(16))", set_up="loading = {}"),
    "a gradient penalty": script(
        loss="""
            x.requires_grad_()
            logits = model(x)
            (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
            return F.cross_entropy(logits, y) + slope.square().sum(1).mean()
        """
    ),
    "an unseeded generator": script(
        loss="return F.cross_entropy(model(x + np.random.default_rng().normal() / 9), y)"
    ),
    "collectives of its own": script(
        set_up="loading = {}",
        loss="""
            total = x.sum(0)
            torch.distributed.all_reduce(total)
            return F.cross_entropy(model(x - total / 12), y)
        """,
    ),
}
