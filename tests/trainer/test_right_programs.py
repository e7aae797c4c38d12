"""No check stops a right program, and a random loss is right or stopped."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import instep
from tests.processes import on_all, slow
from tests.reference import assert_close, mlp, plain_loop, points, sgd
from tests.trainer.programs import PROGRAMS

pytestmark = [pytest.mark.warm, pytest.mark.sampled(3)]
NAMES = [slow(name) if name.startswith(("timm", "transformers")) else name for name in PROGRAMS]


def trained(world, name, steps=6, **options):
    """Its weights, and for a plain program the plain loop's."""
    torch.manual_seed(0)
    made = PROGRAMS[name]()
    model, expected = made.model, None
    if made.is_plain and options.get("precision", "fp32") == "fp32":
        batches = [b for _ in range(2) for b in DataLoader(made.data, 12, **made.loading)][:steps]
        other = copy.deepcopy(model)
        expected = plain_loop(other, torch.optim.SGD(other.parameters(), 0.01), made.loss, batches)
    parts = [model.critic, model.maker] if made.second else [model]
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in parts]
    loader = instep.Loader(made.data, 12, micro_batch=4, **made.loading)
    trainer = instep.Trainer(world, model, optimizers, made.loss, loader, progress=False, **options)
    for batch in trainer.batches(steps):
        trainer.step(batch, optimizer=optimizers[0])
        if made.second:
            trainer.step(batch, loss_fn=made.second, optimizer=optimizers[1])
    assert trainer.steps == steps and not world.warnings
    return model.state_dict(), expected


def check(name, **options):
    weights, expected = zip(*on_all(2, lambda w: trained(w, name, **options)), strict=True)
    assert_close(weights, expected[0] or weights[0], 2e-6)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", NAMES)
def test_a_right_program_is_not_stopped(name, precision):
    check(name, precision=precision)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.thinned(13)
def test_nor_under_compile(name):
    def work(world):
        torch.compiler.reset()
        # Tracing and autograd decide what the checks see. Inductor's kernels would take an hour.
        with pytest.MonkeyPatch.context() as patch:
            if name != "label_smoothing_with_ignored_labels":
                backend = torch._dynamo.lookup_backend("aot_eager")
                patch.setattr("instep.internals.compiler_backend", lambda _: backend)
            return trained(world, name, steps=2, compile=True)

    if name == "a_gan_with_a_gradient_penalty":
        pytest.skip("torch.compile takes no gradient of a gradient")
    weights, expected = zip(*on_all(2, work), strict=True)
    assert_close(weights, expected[0] or weights[0], 2e-6)


def random_loss(seed):
    """A loss, and whether it is a plain mean or sum, which must never be stopped."""
    draw = random.Random(seed)
    weights = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64)
    elements = [
        lambda out, x, y: F.cross_entropy(out, y, reduction="none")[:, None],
        lambda out, x, y: (out - x[:, :3]).square(),
        lambda out, x, y: (out * x[:, 3:]).relu(),
    ]
    masks = [
        lambda x, y: torch.ones_like(x[:, :1]),
        lambda x, y: (y > 0)[:, None].double(),
        lambda x, y: (x[:, :1] > 0.8).double(),
        lambda x, y: weights[y][:, None] + 1,
    ]
    reductions = [
        lambda each, mask: (each * mask).mean(),
        lambda each, mask: (each * mask).sum() / 7,
        lambda each, mask: (each * mask).sum() / len(each),
        lambda each, mask: (each * mask).sum() / mask.sum().clamp(min=1),
        lambda each, mask: (each * mask).sum() / max(1, mask.sum().item()),
        lambda each, mask: (each * mask).sum() * (1 / (mask.sum() + 1e-14)),
        lambda each, mask: each[mask[:, 0] > 0].mean(),
        lambda each, mask: torch.where(mask > 0, each, 0).sum() / (mask > 0).sum().clamp(min=1),
        lambda each, mask: (each * mask).mean(0).sum(),
    ]
    couplings = [
        lambda each: each - each.mean(0).detach() / 2,
        lambda each: each * each.mean(),
        lambda each: each + each.roll(1, 0).square(),
        lambda each: each / each.detach().max().clamp(min=0.1),
    ]

    def term():
        element, mask, reduce = map(draw.choice, (elements, masks, reductions))
        couple = draw.choice(couplings) if draw.random() < 0.2 else None
        factor = draw.choice([1, 0.5, 3])

        def value(out, x, y):
            each = element(out, x, y)
            return factor * reduce(couple(each) if couple else each, mask(x, y))

        return value, couple is None

    terms = [term() for _ in range(draw.choice([1, 1, 2]))]
    after = draw.choice([None] * 6 + [torch.log1p, torch.square])

    def loss(model, batch):
        total = sum(value(model(batch[0]), *batch) for value, _ in terms)
        return after(total.abs()) if after else total

    return loss, len(terms) == 1 and terms[0][1] and after is None


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 600), marks=pytest.mark.long)], ids=str
)
def test_a_random_loss_is_right_or_stopped_and_a_plain_mean_is_never_stopped(seeds):
    inputs, labels = points(48).tensors
    inputs[::12, 0], labels[::12] = 1, 1  # So that no global batch is all masked.
    data = TensorDataset(inputs, labels)

    def outcome(world, seed):
        (loss, is_plain), model, other = random_loss(seed), mlp(), mlp()
        loader = instep.Loader(data, 12, micro_batch=[1, 2, 4, 5, None][seed % 5])
        trainer = instep.Trainer(world, model, sgd(model), loss, loader, progress=False)
        try:
            for batch in trainer.batches(4):
                trainer.step(batch)
        except instep.UsageError:
            if is_plain:
                return "stopped though plain"
        expected = plain_loop(other, sgd(other), loss, [*DataLoader(data, 12)][: trainer.steps])
        gap = max((expected[k] - v).abs().max() for k, v in model.state_dict().items())
        return "wrong" if not gap < 1e-9 else "right" if trainer.steps == 4 else "stopped"

    found = on_all(2, lambda world: {seed: outcome(world, seed) for seed in seeds})[0]
    assert {seed: each for seed, each in found.items() if each not in ("right", "stopped")} == {}
    assert set(found.values()) == {"right", "stopped"}
