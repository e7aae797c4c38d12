"""Hugging Face models, from `save_pretrained` through shards to `from_pretrained`."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save_file

import instep
from tests.processes import INSTEP, on_all, run
from tests.reference import mlp

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
TEXT = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
ARCHITECTURES = {
    "LlamaForCausalLM": TEXT,
    "MistralForCausalLM": TEXT,
    "Qwen3ForCausalLM": TEXT | {"tie_word_embeddings": True},
    "Phi3ForCausalLM": TEXT,
    "Gemma3ForCausalLM": TEXT,
    "GPTNeoXForCausalLM": TEXT,
    "GPT2LMHeadModel": {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2},
    "BertForMaskedLM": TEXT,
    "MixtralForCausalLM": TEXT | EXPERTS | {"num_local_experts": 4},
    "Qwen3MoeForCausalLM": TEXT | EXPERTS | {"moe_intermediate_size": 8},
    "OlmoeForCausalLM": TEXT | EXPERTS,
    "ViTForImageClassification": VISION,
    "Gemma3ForConditionalGeneration": {
        "text_config": TEXT,
        "vision_config": VISION,
        "mm_tokens_per_image": 1,
    },
}


def kind_of(name):
    return getattr(__import__("transformers"), name)


def inputs(name):
    torch.manual_seed(1)
    return list(torch.randn(6, 3, 8, 8) if "ViT" in name else torch.randint(1, 32, (6, 5)))


def loss_fn(model, x):
    return instep.Mean(model(x).logits.sin().mean(), len(x))


def save(name):
    torch.manual_seed(0)
    kind_of(name)(kind_of(name).config_class(**ARCHITECTURES[name])).save_pretrained(name)


def sharded(world, name):
    with torch.device("meta"):
        model = kind_of(name)(kind_of(name).config_class.from_pretrained(name))
    units = {type(m) for m in model.modules() if type(m).__name__.endswith(("Layer", "Block"))}
    return instep.shard(world, model, units, weights=name).eval()


def two_steps(world, model, name, **options):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)
    loader = instep.Loader(inputs(name), 3, micro_batch=1)
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, progress=False, **options)
    for batch in trainer.batches(2):
        trainer.step(batch)
    return trainer


def logits(model, name):
    return model.eval()(torch.stack(inputs(name))).logits.detach()


def test_thirteen_architectures_give_the_plain_routes_logits():
    def work(world):
        for name in ARCHITECTURES:
            two_steps(world, sharded(world, name), name).export(f"out/{name}")

    for name in ARCHITECTURES:
        save(name)
    on_all(2, work)
    for name in ARCHITECTURES:
        plain = kind_of(name).from_pretrained(name)
        before, optimizer = logits(plain, name), torch.optim.SGD(plain.parameters(), 0.5)
        for x in torch.stack(inputs(name)).split(3):
            optimizer.zero_grad()
            loss_fn(plain, x).value.backward()
            optimizer.step()
        ours, found = kind_of(name).from_pretrained(f"out/{name}", output_loading_info=True)
        assert not any(found.values()), (name, found)
        torch.testing.assert_close({name: logits(ours, name)}, {name: logits(plain, name)})
        assert not torch.allclose(before, logits(plain, name), atol=1e-3), name


def test_an_adapter_exports_alone_or_merged_also_from_the_command():
    import peft

    def adapted(model, **more):
        torch.manual_seed(2)
        config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear", **more)
        return peft.get_peft_model(model, config).eval()

    def work(world):
        # Added before `shard`, an adapter is sharded too, and may be of any kind.
        early = adapted(
            kind_of(llama).from_pretrained(llama), use_dora=True, modules_to_save=["lm_head"]
        )
        instep.shard(world, early, [type(early.get_base_model().model.layers[0])])
        found = {}
        for name, model in ((llama, early), (gpt, adapted(sharded(world, gpt)))):
            trainer = two_steps(world, model, name, run_dir=f"run/{name}")
            for _ in range(2):
                trainer.export(f"merged/{name}/")
            trainer.export(f"alone/{name}/", trained_only=True)
            found[name] = trainer.map(lambda m, _, name=name: logits(m, name), [0])[0]
        with pytest.raises(instep.UsageError, match="a folder of its own"):
            trainer.export(f"merged/{name}/", trained_only=True)
        # With one prompt a worker is idle, and joins none of transformers' own collective calls.
        prompt = inputs(name)[0][None]
        (tokens,) = trainer.map(lambda m, x: m.generate(x, max_new_tokens=2), [prompt])
        assert tokens.shape == (1, 7)
        with pytest.raises(instep.UsageError, match="Export to its folder"):
            trainer.export("model.safetensors")
        with pytest.raises(instep.UsageError, match="export"):
            model.get_base_model().save_pretrained("no")
        return found

    for name in (llama := "LlamaForCausalLM", gpt := "GPT2LMHeadModel"):
        save(name)
    for name, expected in on_all(2, work)[0].items():
        run(*INSTEP, "export", f"run/{name}", f"again/{name}/")
        alone = peft.PeftModel.from_pretrained(kind_of(name).from_pretrained(name), f"alone/{name}")
        for model in (
            alone,
            *(kind_of(name).from_pretrained(f"{f}/{name}") for f in ("merged", "again")),
        ):
            torch.testing.assert_close(logits(model, name), expected, atol=1e-4, rtol=1e-4)
    mine = Path(gpt, "config.json").read_bytes()
    assert "did not write" in run(*INSTEP, "export", f"run/{gpt}", gpt, status=1)
    assert Path(gpt, "config.json").read_bytes() == mine


def test_weights_that_would_be_read_wrongly_are_refused():
    save(name := "LlamaForCausalLM")
    stored, key = load(Path(name, "model.safetensors").read_bytes()), "model.layers.0.mlp.up_proj."

    def work(world):
        changes = {
            "is quantised": {f"{key}weight": stored[f"{key}weight"].to(torch.float8_e4m3fn)},
            "up_proj.bias": {f"{key}bias": torch.ones(16)},
        }
        for words, change in changes.items():
            with world.main_first():
                if world.is_main:
                    save_file(stored | change, f"{name}/model.safetensors")
            with pytest.raises(instep.UsageError, match=words):
                sharded(world, name)

    on_all(2, work)


def test_a_large_model_goes_into_several_files_and_is_never_whole_in_memory():
    def work(world):
        from instep.storage import pretrained

        def peak():
            return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

        pretrained._FILE_BYTES = 20 << 20
        sizes = TEXT | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16}
        with torch.device("meta"):
            model = kind_of(name)(kind_of(name).config_class(**sizes))
        instep.shard(world, model, [type(model.model.layers[0])])
        trainer = two_steps(world, model, name)
        Path("/proc/self/clear_refs").write_text("5")
        before = peak()
        trainer.export("out/")
        return peak() - before, instep.fingerprint(model)

    name = "LlamaForCausalLM"
    rises, fingerprints = zip(*on_all(4, work), strict=True)
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    unit = index["metadata"]["total_size"] / 16
    assert len(os.listdir("out")) > 10 and max(rises) < unit + (20 << 20), rises
    assert instep.fingerprint(kind_of(name).from_pretrained("out")) == fingerprints[0]


def test_unusual_models_are_exported_right_or_refused():
    def work(world):
        import peft
        from torchao import quantization

        kind = kind_of(name := "LlamaForCausalLM")

        def export(model, folder, **options):
            two_steps(world, model, name).export(folder, **options)
            return model

        def lora(model, **more):
            settings = {"r": 2, "init_lora_weights": False, "target_modules": ["q_proj"]}
            return peft.get_peft_model(
                model, peft.LoraConfig(task_type="CAUSAL_LM", **settings, **more)
            )

        def resized():
            (model := kind.from_pretrained(name)).resize_token_embeddings(36, mean_resizing=False)
            return model

        save(name)
        Path(name, "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
        export(sharded(world, name), "chat")
        assert kind.from_pretrained("chat").generation_config.eos_token_id == [2, 7]

        model = export(lora(resized()), "resized", trained_only=True)
        loaded = peft.PeftModel.from_pretrained(resized(), "resized")
        torch.testing.assert_close(logits(loaded, name), logits(model, name))

        layers = (model := lora(kind.from_pretrained(name))).get_base_model().model.layers
        layers[0] = torch.compile(layers[0], backend="eager")
        export(model, "compiled")
        torch.testing.assert_close(
            logits(kind.from_pretrained("compiled"), name), logits(model, name)
        )

        with pytest.raises(instep.UsageError, match="only LoRA and DoRA"):
            export(lora(kind.from_pretrained(name), alora_invocation_tokens=[3]), "variant")
        frozen = (model := kind.from_pretrained(name)).model.layers.requires_grad_(False)
        quantization.quantize_(frozen, quantization.Int8WeightOnlyConfig())
        with pytest.raises(instep.UsageError, match="may be quantised"):
            export(model, "quantised")

    on_all(1, work)


def test_weights_reach_a_layer_under_torchs_checkpoint_wrapper():
    def work(world):
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        save_file(mlp().state_dict(), "weights.safetensors")
        model = mlp().to("meta")
        model[0] = checkpoint_wrapper(model[0])
        instep.shard(world, model, torch.nn.Linear, weights="weights.safetensors")
        return instep.fingerprint(model) == instep.fingerprint(mlp())

    assert on_all(1, work) == [True]
