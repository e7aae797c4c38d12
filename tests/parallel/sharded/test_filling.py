"""A model that is made on the meta device, and gets its values as it is sharded."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import instep
from tests import transformer
from tests.parallel.sharded.test_training import whole_state
from tests.processes import on_all
from tests.reference import assert_close, mlp, sizes, train

pytestmark = pytest.mark.warm


def on_meta(make):
    with torch.device("meta"):
        return make()


def test_reset_parameters_gives_the_same_values_at_any_size():
    def work(world):
        model = instep.shard(world, on_meta(transformer.Transformer), transformer.Block)
        assert model.head.weight is model.embedding.weight
        return whole_state(model)

    (expected,) = on_all(1, work)
    assert_close(on_all(3, work), expected, 0)
    assert not torch.equal(*(expected[f"blocks.{i}.linear1.weight"] for i in (0, 1)))
    # The attention's rule comes after that of its projection, as when it is made on the CPU.
    assert not expected["blocks.0.self_attn.out_proj.bias"].any() and expected["scale"] == 0.5
    assert not torch.equal(on_all(1, work, seed=1)[0]["places"], expected["places"])


def test_a_parents_rule_reaches_into_units_and_spares_what_has_values():
    class Scaled(nn.Sequential):
        def reset_parameters(self):
            for layer in self:
                nn.init.uniform_(layer.weight, 5, 6)

    def work(world):
        model = on_meta(lambda: Scaled(nn.Linear(3, 3), nn.Linear(3, 3)))
        model.append(nn.Linear(3, 3))
        nn.init.constant_(model[2].weight, 7 + world.rank)
        return whole_state(instep.shard(world, model, nn.Linear))

    state, _ = on_all(2, work)
    assert (state["0.weight"] >= 5).all() and (state["2.weight"] == 7).all()
    assert (state["0.weight"] != state["1.weight"]).all()


@sizes
def test_weights_come_from_a_file_or_from_a_folder_of_several(workers):
    expected = transformer.Transformer().double().state_dict()
    stored = {name: value for name, value in expected.items() if name != "head.weight"}
    save_file(stored, "one.safetensors")
    Path("folder").mkdir()
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(stored)}
    for file in set(files.values()):
        save_file({k: v for k, v in stored.items() if files[k] == file}, f"folder/{file}")
    index = json.dumps({"weight_map": files}, indent=2).replace("\n", "\r\n")
    Path("folder/model.safetensors.index.json").write_text(index, "utf-8-sig")

    def work(world, weights):
        model = on_meta(transformer.Transformer)
        return whole_state(instep.shard(world, model, transformer.Block, weights=weights))

    for weights in ("one.safetensors", Path("folder")):
        assert_close(on_all(workers, work, weights), {k: v.float() for k, v in expected.items()}, 0)


def test_values_that_cannot_be_had_are_named():
    state = mlp().state_dict()
    save_file({name: state[name] for name in list(state)[1:]}, "lacking.safetensors")
    save_file(mlp(hidden=9).state_dict(), "wider.safetensors")
    Path("cut.safetensors").write_bytes(Path("wider.safetensors").read_bytes()[:-9])

    def with_a_table():
        model = mlp()
        model.register_buffer("table", torch.arange(3))
        return model

    def work(world):
        for make, weights, message in [
            (mlp, "lacking.safetensors", r"has no 0\.weight\."),
            (
                mlp,
                "wider.safetensors",
                r"0\.bias has the shape \[8\] in the model, but \[9",
            ),
            (mlp, "cut.safetensors", "not a whole safetensors file"),
            (mlp, "distilbert/distilgpt2", "There is no file"),
            (with_a_table, None, "table is on the meta device, and nothing gives it a value"),
        ]:
            with pytest.raises(instep.InstepError, match=message):
                instep.shard(world, on_meta(make), nn.Linear, weights=weights)

    on_all(2, work)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_a_hugging_face_model_is_filled_trained_exported_and_loaded_again(lora):
    def work(world, shards):
        import peft
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=23, num_hidden_layers=2, **sizes)
        config.tie_word_embeddings, config.use_cache = True, False
        model = transformers.LlamaForCausalLM(config)
        if shards:  # Its rotary frequencies are in no file.
            model = on_meta(lambda: transformers.LlamaForCausalLM(config))
            instep.shard(world, model, type(model.model.layers[0]), weights="first")
        else:
            model.save_pretrained("first")
        torch.manual_seed(1)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model = peft.get_peft_model(model, peft.LoraConfig(r=2)) if lora else model

        def loss_fn(model, batch):
            return instep.Mean(
                model(batch[0], labels=batch[1]).loss, (batch[1][:, 1:] != -100).sum()
            )

        def generate(model, batch):
            return list(model.generate(batch[0][:, :3], max_new_tokens=4, do_sample=False))

        loader = instep.Loader(transformer.sentences(), 14, micro_batch=2)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        train(trainer := instep.Trainer(world, model, optimizer, loss_fn, loader))
        trainer.export(f"{shards}/model.safetensors", trained_only=lora)
        if shards and not lora and world.is_main:
            config.save_pretrained("True")
            loaded = transformers.AutoModelForCausalLM.from_pretrained("True")
            assert instep.fingerprint(loaded) == trainer.summary["fingerprint"]
        return trainer.summary["fingerprint"], [
            row.tolist() for row in trainer.predict(generate, loader)
        ]

    (expected,) = on_all(1, work, False, exact=True)
    assert on_all(3, work, True, exact=True) == [expected] * 3
    exported = load_file("True/model.safetensors")
    assert_close([exported], load_file("False/model.safetensors"), 0)
    assert all(("lora" in name) == lora for name in exported)
