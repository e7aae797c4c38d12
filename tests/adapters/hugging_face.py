"""Scripts for transformers' trainers as people write them. `prepare` is their one further line.

python -m tests.adapters.hugging_face KIND [--resume] [--pause SECONDS]
"""

import argparse
import os
import random
import time
from pathlib import Path

import datasets
import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import torchmetrics
import transformers as hf

import instep

WORDS = ["<pad>", "<eos>", "<unk>", *"abcdefghijklmnopq"]
ROWS, HELD_OUT = 47, 21


def tokenizer():
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>")
    (plain := tokenizers.Tokenizer(model)).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=plain, **special)


def sentences(count, seed):
    choose = random.Random(seed)
    return [" ".join(choose.choices(WORDS[3:], k=choose.randint(2, 11))) for _ in range(count)]


def splits(**columns):
    """Each column is a function of a sentence."""
    return {
        name: datasets.Dataset.from_dict(
            {key: list(map(make, sentences(count, count))) for key, make in columns.items()}
        )
        for name, count in (("train_dataset", ROWS), ("eval_dataset", HELD_OUT))
    }


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def llama(kind, dropout, **more):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(WORDS), "num_hidden_layers": 1, "pad_token_id": 0}
    return kind(hf.LlamaConfig(**sizes, attention_dropout=dropout, eos_token_id=1, **more))


def bert(dropout, **more):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return hf.BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes, **more)


def causal(settings, dropout, **more):
    settings = {"include_num_input_tokens_seen": "non_padding"} | settings
    given = splits(input_ids=ids) | more
    collator = hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    model, args = llama(hf.LlamaForCausalLM, dropout), hf.TrainingArguments(**settings)
    return hf.Trainer(model, args, **{"data_collator": collator} | given)


def streamed(settings, dropout):
    streams = {k: v.to_iterable_dataset(3) for k, v in splits(input_ids=ids).items()}
    streams["train_dataset"] = streams["train_dataset"].shuffle(1, buffer_size=9)
    return causal(settings | {"max_steps": 13}, dropout, **streams)


def by_length(settings, dropout):
    more = {"train_sampling_strategy": "group_by_length", "dataloader_num_workers": 1}
    return causal(settings | more, dropout)


def masked(settings, dropout):
    """Its collator makes a generator at its first call."""
    words = tokenizer()
    words.mask_token = words.eos_token
    collator = hf.DataCollatorForLanguageModeling(words, mlm_probability=0.5, seed=1)
    model, args = hf.BertForMaskedLM(bert(dropout)), hf.TrainingArguments(**settings)
    return hf.Trainer(model, args, collator, **splits(input_ids=ids))


def seq2seq(settings, dropout):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(
        vocab_size=len(WORDS), **sizes, dropout_rate=dropout, decoder_start_token_id=0
    )
    model = hf.T5ForConditionalGeneration(config)

    def metrics(found):
        return {"rows": len(found.predictions), "tokens": found.predictions.clip(0).sum()}

    return hf.Seq2SeqTrainer(
        model,
        hf.Seq2SeqTrainingArguments(
            **settings, predict_with_generate=True, generation_max_length=6
        ),
        hf.DataCollatorForSeq2Seq(tokenizer(), model),
        compute_metrics=metrics,
        **splits(input_ids=ids, labels=lambda text: ids(text)[::-2]),
    )


class DistillationTrainer(hf.Trainer):
    """TRL has one of this name, which generates."""


class Weighted(DistillationTrainer):
    """A user's subclass, which keeps tallies of its own."""

    seen, worst = 100, 0.0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits, labels, torch.tensor([0.2, 1.0, 5.0]))
        self.seen += len(labels)
        model.labels.update(labels)
        self.worst = max(self.worst, loss.item())
        self.losses.append(loss.item())
        if model.training and (self.state.global_step == 1 or self.accelerator.sync_gradients):
            self.log({"of_a_micro_batch": loss.item()})
        return (loss, outputs) if return_outputs else loss

    def log(self, logs, *arguments):
        tallies = {"seen": self.seen, "worst": self.worst, "median": np.median(self.losses[-5:])}
        tallies["labels"] = self.model.labels.compute().item()
        super().log(logs | tallies, *arguments)


class Reading(hf.TrainerCallback):
    def on_evaluate(self, *_, model, eval_dataloader, **__):
        model(**next(iter(eval_dataloader)))


def class_weights(settings, dropout):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "save_total_limit": 1}
    trainer = Weighted(
        hf.BertForSequenceClassification(bert(dropout, num_labels=3)),
        hf.TrainingArguments(**settings | best | {"num_train_epochs": 9, "learning_rate": 0.1}),
        processing_class=tokenizer(),
        compute_metrics=lambda p: {"accuracy": (p.predictions == p.label_ids).mean()},
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(1),
        callbacks=[hf.EarlyStoppingCallback(2), Reading()],
        **splits(input_ids=ids, label=lambda text: len(text) % 3),
    )
    trainer.model.labels = torchmetrics.SumMetric()
    trainer.losses, trainer.worst = [], 0.0
    return trainer


class Editing(hf.Trainer):
    """It does something to the gradients after each backward pass."""

    def training_step(self, model, inputs, *arguments):
        loss = super().training_step(model, inputs, *arguments)
        self.edit(self, lambda: hf.Trainer.training_step(self, model, inputs, *arguments))
        return loss


def masking(trainer, _):
    for each in (p for p in trainer.model.parameters() if p.grad is not None):
        each.grad[::2] = 0


def centring(trainer, _):
    for each in (p for p in trainer.model.parameters() if p.grad is not None):
        each.grad -= each.grad.mean()


def clipping(trainer, _):
    if trainer.accelerator.sync_gradients:
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 5)


def attacking(trainer, backward):
    """The fast gradient method."""
    weight = trainer.model.get_input_embeddings().weight
    kept, weight.data = weight.data, weight.data + 0.1 * weight.grad / weight.grad.norm()
    backward()
    weight.data = kept


def editing(settings, dropout, edit=masking):
    """Its gradient has several buckets."""
    model = llama(hf.LlamaForCausalLM, dropout, head_dim=8192)
    collator = hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    args = hf.TrainingArguments(**settings | {"max_steps": 3})
    trainer = Editing(model, args, collator, **splits(input_ids=ids))
    trainer.edit = edit
    return trainer


def sft(settings, dropout):
    import peft
    import trl

    rows, held_out = splits(text=str).values()
    return trl.SFTTrainer(
        llama(hf.LlamaForCausalLM, dropout),
        trl.SFTConfig(**{"bf16": False, "gradient_checkpointing": True} | settings),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=2, lora_dropout=dropout, target_modules="all-linear"),
        train_dataset=rows,
        eval_dataset=held_out.to_iterable_dataset(),
    )


def pairs():
    return splits(
        prompt=lambda t: t[:3], chosen=lambda t: f" {t}", rejected=lambda t: f" {t[::-1]} a"
    )


def dpo(settings, dropout):
    import trl

    model, reference = (llama(hf.LlamaForCausalLM, dropout) for _ in range(2))
    config = trl.DPOConfig(**settings, bf16=False, disable_dropout=False)
    return trl.DPOTrainer(model, reference, config, processing_class=tokenizer(), **pairs())


def reward(settings, dropout):
    import trl

    model = llama(hf.LlamaForSequenceClassification, dropout, num_labels=1)
    config = trl.RewardConfig(**settings, bf16=False, disable_dropout=False)
    return trl.RewardTrainer(model, config, processing_class=tokenizer(), **pairs())


def embeddings(settings, dropout):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import evaluation, losses

    for part in (config := bert(dropout), tokenizer()):
        part.save_pretrained(folder := f"encoder-{os.getpid()}")
    torch.save(hf.BertModel(config).state_dict(), f"{folder}/pytorch_model.bin")
    model = st.SentenceTransformer(folder, device="cpu")
    best, pairs = {"metric_for_best_model": "pearson_cosine"}, [sentences(5, n) for n in (1, 2)]
    return st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(**settings | best),
        loss=losses.MultipleNegativesRankingLoss(model, gather_across_devices=True),
        evaluator=evaluation.EmbeddingSimilarityEvaluator(*pairs, range(5), write_csv=False),
        **splits(anchor=str, positive=lambda text: text[2:]),
    )


KINDS = {f.__name__: f for f in (causal, streamed, by_length, seq2seq, class_weights)}
KINDS |= {f.__name__: f for f in (sft, dpo, reward, embeddings, masked, editing)}


def make(kind, folder, dropout=0.0, **changes):
    torch.set_default_dtype(torch.float32 if changes.get("bf16") else torch.float64)
    datasets.disable_progress_bars()
    hf.utils.logging.disable_progress_bar()
    hf.set_seed(3)
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 5}
    settings |= {"per_device_eval_batch_size": 4, "num_train_epochs": 3, "learning_rate": 0.01}
    settings |= {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "logging_steps": 1}
    settings |= {"output_dir": folder, "use_cpu": True, "disable_tqdm": True, "warmup_steps": 2}
    return KINDS[kind](settings | {"report_to": []} | changes, dropout)


def outcome(trainer):
    """The weights, and every logged number that is no time."""
    timed = ("runtime", "per_second", "preparation_time")
    logged = [
        {key: value for key, value in row.items() if not key.endswith(timed)}
        for row in trainer.state.log_history
    ]
    return {k: v.clone() for k, v in trainer.model.state_dict().items()}, logged


class Pausing(hf.TrainerCallback):
    def __init__(self, seconds):
        self._seconds = seconds

    def on_step_end(self, args, state, control, **_):
        print(f"worker {args.process_index} of step {state.global_step} has pid {os.getpid()}")
        time.sleep(self._seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kind")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--pause", type=float, default=0)
    given = parser.parse_args()
    trainer = instep.prepare(make(given.kind, "run", dropout=0.2), exact=True)
    trainer.add_callback(Pausing(given.pause))
    trainer.train(given.resume)
    if trainer.is_world_process_zero():
        Path("fingerprint").write_text(instep.fingerprint(trainer.model))
