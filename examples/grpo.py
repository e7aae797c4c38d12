"""Teach a small language model to add, by reinforcement learning with GRPO (Shao et al., 2024).

instep run -w 2 examples/grpo.py [--shard] [--out runs/grpo]

It needs transformers. Killed and run again on any number of workers, it ends with the same bits.
"""

import argparse
import copy
import itertools

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import instep

# The tokens from 0 to 8 are those numbers.
END, PAD = 9, 10
GROUP, UPDATES, CLIP, BETA = 8, 2, 0.2, 0.01


def log_probabilities(model, tokens):
    """Of each token after the prompt's two."""
    logits = model(tokens[:, :-1], use_cache=False).logits[:, 1:]
    return logits.log_softmax(-1).gather(-1, tokens[:, 2:, None])[..., 0]


def sample(model, prompts):
    """A group of answers to each prompt. They end at different lengths."""
    prompts = prompts.repeat_interleave(GROUP, 0)
    options = {"max_new_tokens": 3, "do_sample": True, "synced_gpus": False}
    tokens = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
    is_end = tokens[:, 2:] == END
    rewards = (tokens[:, 2] == prompts.sum(1)).float().view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    return {
        "tokens": tokens,
        "mask": is_end.cumsum(1) - is_end.long() == 0,
        "old": log_probabilities(model, tokens),
        "advantages": advantages.view(-1, 1),
        "rewards": rewards,
    }


def loss_fn(model, rollout):
    new, advantages = log_probabilities(model, rollout["tokens"]), rollout["advantages"]
    ratio, drift = (new - rollout["old"]).exp(), rollout["reference"] - new
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    losses = BETA * (drift.exp() - drift - 1) - gain
    return instep.Mean(losses[rollout["mask"]].mean(), rollout["mask"].sum())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/grpo")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--shard", action="store_true")
    args = parser.parse_args(argv)

    world = instep.init(seed=0, exact=True)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    tokens = {"vocab_size": 11, "eos_token_id": END, "pad_token_id": PAD}
    policy = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes, **tokens)).to(world.device)
    reference = copy.deepcopy(policy).requires_grad_(False)
    for model in (policy, reference) if args.shard else ():
        instep.shard(world, model, [LlamaDecoderLayer])
    optimizer = torch.optim.AdamW(policy.parameters(), args.lr)
    prompts = list(torch.tensor(list(itertools.product(range(5), repeat=2))))
    loader = instep.Loader(prompts, 25, micro_batch=5, shuffle=True)
    saving = {"run_dir": args.out, "checkpoint_every": 10}
    trainer = instep.Trainer(world, policy, optimizer, loss_fn, loader, **saving)

    def with_reference(_, rollout):
        return rollout | {"reference": log_probabilities(reference, rollout["tokens"])}

    for batch in trainer.batches(args.steps):
        rollouts = trainer.map(with_reference, trainer.map(sample, batch))
        for _ in range(UPDATES):
            trainer.step(rollouts)
        rewards = torch.cat([each["rewards"] for each in rollouts])
        trainer.log(reward=rewards.mean(), tokens=sum(each["mask"].sum() for each in rollouts))
    world.print("fingerprint", instep.fingerprint(policy))


if __name__ == "__main__":
    main()
