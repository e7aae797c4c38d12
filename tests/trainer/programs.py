"""Right programs, as people write them. Each gives a model, its losses and its data."""

import copy
import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset, default_collate

N = 48
PROGRAMS = {}


def net(inputs=6, outputs=3, *middle):
    return nn.Sequential(nn.Linear(inputs, 16), *middle, nn.ReLU(), nn.Linear(16, outputs))


def labelled():
    return TensorDataset(torch.randn(N, 6), torch.randint(3, (N,)))


def images(size=8):
    return TensorDataset(torch.randn(N, 3, size, size), torch.randint(3, (N,)))


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@dataclass
class Program:
    loss: Any = classify
    model: nn.Module = field(default_factory=net)
    data: Any = field(default_factory=labelled)
    loading: dict = field(default_factory=dict)
    #: For a GAN, a second loss. The first trains `model.critic`, and this one `model.maker`.
    second: Any = None
    #: It draws nothing and has no BatchNorm, so the plain loop's weights are expected.
    is_plain: bool = False


def program(make):
    PROGRAMS[make.__name__] = make


@program
def dropout():
    return Program(model=net(6, 3, nn.Dropout(0.5)))


@program
def batch_norm_and_dropout2d():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout2d(0.3), nn.Flatten()
    return Program(model=nn.Sequential(*layers, nn.Linear(144, 3)), data=images())


@program
def batch_norm_without_running_statistics():
    return Program(model=net(6, 3, nn.BatchNorm1d(16, track_running_stats=False)))


def mixed(share, order):
    def loss(model, batch):
        (x, y), weight = batch, share()
        other = order(len(x))
        logits = model(weight * x + (1 - weight) * x[other])
        return weight * F.cross_entropy(logits, y) + (1 - weight) * F.cross_entropy(
            logits, y[other]
        )

    return Program(loss)


@program
def mixup_with_numpy():
    return mixed(lambda: np.random.beta(1, 1), np.random.permutation)


@program
def mixup_with_randperm():
    return mixed(lambda: torch.distributions.Beta(1.0, 1.0).sample(), torch.randperm)


@program
def mixup_with_a_flip():
    return mixed(lambda: torch.rand(()), lambda n: torch.arange(n).flip(0))


@program
def cutmix_in_collate_fn():
    from torchvision.transforms import v2

    mix = v2.RandomChoice([v2.CutMix(num_classes=3), v2.MixUp(num_classes=3)])
    model = nn.Sequential(nn.Flatten(), net(192))
    return Program(
        model=model, data=images(), loading={"collate_fn": lambda r: mix(*default_collate(r))}
    )


@program
def a_random_batch_transform():
    def flip(batch):
        return batch[0] * random.choice([1, -1]) + 0.1 * torch.randn_like(batch[0]), batch[1]

    return Program(loading={"batch_transform": flip})


@program
def label_smoothing_with_ignored_labels():
    (data := labelled()).tensors[1][torch.arange(N) % 12 < 5] = -100
    return Program(
        lambda m, b: F.cross_entropy(m(b[0]), b[1], label_smoothing=0.1), data=data, is_plain=True
    )


@program
def focal_loss():
    def loss(model, batch):
        each = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return ((1 - torch.exp(-each)) ** 2 * each).mean()

    return Program(loss, is_plain=True)


def vae(total):
    def loss(model, batch):
        mean, log_variance = model["encode"](batch[0]).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (0.5 * log_variance).exp()
        error = F.mse_loss(model["decode"](code), batch[0], reduction="sum")
        divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        return total(error + divergence, len(code))

    return Program(loss, nn.ModuleDict({"encode": net(6, 4), "decode": net(2, 6)}))


@program
def a_summed_vae():
    return vae(lambda loss, _: loss / 100)


@program
def a_vae_by_sample():
    return vae(lambda loss, samples: loss / samples)


@program
def diffusion():
    def loss(model, batch):
        x = batch[0]
        steps, noise = torch.randint(1, 100, (len(x),)), torch.randn_like(x)
        kept = (1 - steps / 100)[:, None]
        return F.mse_loss(
            model(torch.cat([kept.sqrt() * x + (1 - kept).sqrt() * noise, kept], 1)), noise
        )

    return Program(loss, net(7, 6))


@program
def noise_from_numpy():
    return Program(
        lambda m, b: classify(
            m, (b[0] + torch.tensor(np.random.randn(len(b[0]), 6)).to(b[0]), b[1])
        )
    )


@program
def a_gan_with_a_gradient_penalty():
    def critic_loss(gan, batch):
        real = batch[0]
        fake = gan.maker(torch.randn(len(real), 4)).detach()
        share = torch.rand(len(real), 1)
        between = (share * real + (1 - share) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(gan.critic(between).sum(), between, create_graph=True)
        return (
            gan.critic(fake).mean()
            - gan.critic(real).mean()
            + 10 * ((slope.norm(dim=1) - 1) ** 2).mean()
        )

    gan = nn.ModuleDict({"maker": net(4, 6, nn.BatchNorm1d(16)), "critic": net(6, 1)})
    return Program(
        critic_loss, gan, second=lambda g, b: -g.critic(g.maker(torch.randn(len(b[0]), 4))).mean()
    )


@program
def a_critic_with_large_outputs_and_a_small_loss():
    (model := net(6, 1))[-1].bias.data += 1000
    return Program(lambda m, b: m(b[0]).mean() - m(b[0] + 0.01).mean(), model)


@program
def spectral_normalisation():
    return Program(model=nn.Sequential(spectral_norm(nn.Linear(6, 3))), is_plain=True)


@program
def distillation():
    teacher = copy.deepcopy(net()).eval().requires_grad_(False)

    def loss(model, batch):
        logits, soft = model(batch[0]), (teacher(batch[0]) / 2).softmax(1)
        copied = F.kl_div((logits / 2).log_softmax(1), soft, reduction="batchmean")
        return 4 * 0.9 * copied + 0.1 * F.cross_entropy(logits, batch[1])

    return Program(loss, is_plain=True)


@program
def auxiliary_heads():
    def loss(model, batch):
        heads = model(batch[0]).chunk(3, dim=1)
        return torch.stack([F.cross_entropy(each, batch[1]) for each in heads]).mean()

    (data := labelled()).tensors[1][torch.arange(N) % 12 < 3] = -100
    return Program(loss, net(6, 9), data, is_plain=True)


@program
def tasks_weighed_by_their_uncertainty():
    (model := net(6, 4)).spread = nn.Parameter(torch.zeros(2))

    def loss(model, batch):
        out, weights = model(batch[0]), torch.exp(-model.spread)
        first, second = F.cross_entropy(out[:, :3], batch[1]), F.l1_loss(out[:, 3], batch[0][:, 0])
        return weights[0] * first + weights[1] * second + model.spread.sum()

    return Program(loss, model, is_plain=True)


@program
def a_weight_penalty_first():
    (data := labelled()).tensors[1][torch.arange(N) % 12 < 3] = -100
    return Program(
        lambda m, b: 1e-2 * sum(p.square().mean() for p in m.parameters()) + classify(m, b),
        data=data,
        is_plain=True,
    )


def sequences():
    return [(torch.randn(6 + n % 5, 6), torch.randint(1, 3, (1 + n % 3,))) for n in range(N)]


def padded(rows):
    inputs, targets = zip(*rows, strict=True)
    lengths = [torch.tensor(list(map(len, each))) for each in (inputs, targets)]
    return pad_sequence(inputs), torch.cat(targets), *lengths


@program
def ctc():
    def loss(model, batch):
        inputs, targets, *lengths = batch
        return F.ctc_loss(model(inputs).float().log_softmax(2), targets, *lengths)

    return Program(loss, data=sequences(), loading={"collate_fn": padded}, is_plain=True)


@program
def a_packed_lstm_with_a_mask():
    def loss(model, batch):
        inputs, _, lengths, _ = batch
        hidden, _ = model["rnn"](pack_padded_sequence(inputs, lengths, enforce_sorted=False))
        errors = (model["out"](pad_packed_sequence(hidden)[0]) - inputs).square().sum(2)
        mask = torch.arange(len(inputs))[:, None] < lengths
        return (errors * mask).sum() / mask.sum()

    model = nn.ModuleDict({"rnn": nn.LSTM(6, 5, bidirectional=True), "out": nn.Linear(10, 6)})
    return Program(loss, model, sequences(), {"collate_fn": padded}, is_plain=True)


@program
def a_detector():
    def loss(model, batch):
        losses = []
        for image, boxes in zip(*batch, strict=True):
            scores, places = model(image).view(4, 5).split([1, 4], dim=1)
            found = torch.arange(4)[:, None] < len(boxes)
            error = F.binary_cross_entropy_with_logits(scores, found.to(scores), reduction="sum")
            error = error + F.smooth_l1_loss(places[: len(boxes)].to(boxes), boxes, reduction="sum")
            losses.append(error / max(1, len(boxes)))
        return torch.stack(losses).mean()

    data = [(torch.randn(6), torch.rand(n % 4, 4)) for n in range(N)]
    return Program(
        loss, net(6, 20), data, {"collate_fn": lambda r: tuple(zip(*r, strict=True))}, is_plain=True
    )


@program
def boxes_over_a_clamped_count():
    def loss(model, batch):
        found = (batch[1] == 0)[:, None]
        return ((model(batch[0]) - batch[0][:, :3]).abs() * found).sum() / found.sum().clamp(min=1)

    return Program(loss, is_plain=True)


@program
def a_constant_zero_where_nothing_is_found():
    def loss(model, batch):
        found = batch[1] == 0
        return F.mse_loss(model(batch[0])[found], batch[0][found, :3]) if found.any() else 0

    return Program(loss, is_plain=True)


@program
def a_triplet_loss():
    return Program(
        lambda m, b: F.triplet_margin_loss(m(b[0]), m(b[0] + 0.1), m(b[0].flip(1))), is_plain=True
    )


@program
def dice_for_each_sample():
    def loss(model, batch):
        found, wanted = model(batch[0]).sigmoid(), batch[0][:, :3] > 0
        return 1 - ((2 * (found * wanted).sum(1) + 1) / (found.sum(1) + wanted.sum(1) + 1)).mean()

    return Program(loss, is_plain=True)


@program
def a_policy_that_samples():
    def loss(model, batch):
        policy = torch.distributions.Categorical(logits=model(batch[0]))
        action = policy.sample()
        return (
            -(policy.log_prob(action) * (action == batch[1])).mean()
            - 0.01 * policy.entropy().mean()
        )

    return Program(loss)


@program
def reentrant_checkpointing():
    model = nn.Sequential(nn.Linear(6, 6), net(6, 3, nn.Dropout(0.1)))
    return Program(
        lambda m, b: F.cross_entropy(checkpoint(m[1], m[0](b[0]), use_reentrant=True), b[1]), model
    )


@program
def a_loss_that_pops_its_labels_and_works_in_place():
    def loss(model, batch):
        labels = batch.pop("y")
        return F.cross_entropy(model(batch["x"].mul_(2)), labels)

    return Program(loss, data=[{"x": x, "y": y} for x, y in labelled()], is_plain=True)


@program
def a_fixed_batch_size():
    return Program(lambda m, b: F.mse_loss(m(b[0]).view(4, 3), torch.ones(4, 3)))


@program
def a_transformer_layer():
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.1, batch_first=True)
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(30, 3))
    return Program(model=model, data=TensorDataset(torch.randn(N, 5, 6), torch.randint(3, (N,))))


def from_timm(name, **options):
    import timm

    return Program(model=timm.create_model(name, num_classes=3, **options), data=images(32))


@program
def timm_resnet():
    return from_timm("test_resnet", drop_path_rate=0.2, drop_rate=0.1)


@program
def timm_efficientnet():
    return from_timm("test_efficientnet", drop_path_rate=0.2)


@program
def timm_vit():
    return from_timm("test_vit", img_size=32, drop_path_rate=0.2)


def texts(model, **more):
    def collate(rows):
        ids = pad_sequence(rows, batch_first=True)
        return {
            "input_ids": ids,
            "attention_mask": ids > 0,
            "labels": ids.masked_fill(ids == 0, -100),
        }

    data = [torch.randint(1, 20, (3 + n % 7,)) for n in range(N)]
    return Program(lambda m, b: m(**b).loss, model.train(), data, {"collate_fn": collate}, **more)


SMALL = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@program
def transformers_gpt2():
    import transformers

    return texts(transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL)))


@program
def transformers_llama():
    import transformers

    config = transformers.LlamaConfig(**SMALL, intermediate_size=8)
    return texts(transformers.LlamaForCausalLM(config), is_plain=True)


@program
def transformers_bert():
    import transformers

    return texts(
        transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, intermediate_size=8))
    )


@program
def transformers_t5():
    import transformers

    config = transformers.T5Config(**SMALL, d_kv=4, d_ff=8, decoder_start_token_id=0)
    return texts(transformers.T5ForConditionalGeneration(config))
