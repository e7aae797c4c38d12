import functools
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import instep
from tests.adapters.comparing import assert_agree, stock
from tests.processes import INSTEP, Running, run, slow, under, worker_pids

pytestmark = pytest.mark.timeout(600)
KINDS = ["causal", "streamed", "by_length", "seq2seq", "class_weights"]
KINDS += ["sft", "dpo", "reward", "embeddings"]
SCRIPT = ["-m", "tests.adapters.hugging_face"]


def trained(kinds, folder, prepare=None, resume=None, **settings):
    from tests.adapters import hugging_face

    found = {}
    for kind in kinds:
        trainer = hugging_face.make(kind, f"{folder}/{kind}", **settings)
        trainer = trainer if prepare is None else instep.prepare(trainer, **prepare)
        trainer.train(resume and resume.format(kind))
        found[kind] = hugging_face.outcome(trainer)
        if kind in ("seq2seq", "class_weights"):
            found[kind] += (trainer.predict(trainer.eval_dataset).predictions,)
    return found


def prepared(workers, *arguments, exact=False, **settings):
    work = functools.partial(trained, *arguments, prepare={"exact": exact}, **settings)
    return instep.launch(work, workers=workers)


@pytest.mark.parametrize(("kinds", "sizes"), [(KINDS[:1], [2]), slow(KINDS, [2, 3])])
def test_a_prepared_script_computes_what_the_stock_one_does(kinds, sizes):
    expected = stock(trained, kinds, "stock")
    for workers in sizes:
        found = prepared(workers, kinds, workers)
        for kind in kinds:
            assert_agree({kind: found[kind]}, {kind: expected[kind]})
            listed = [sorted(os.listdir(f"{each}/{kind}")) for each in ("stock", workers)]
            assert listed[0] == listed[1]


@pytest.mark.slow
def test_exact_mode_has_the_same_bits_at_any_size_and_after_a_resume():
    kinds = [kind for kind in KINDS if kind != "class_weights"] + ["masked"]
    one = prepared(1, kinds, "one", exact=True, dropout=0.2)
    assert_agree(prepared(2, kinds, "two", exact=True, dropout=0.2), one, 0)
    resumed = prepared(3, kinds, "three", exact=True, dropout=0.2, resume="two/{}/checkpoint-6")
    assert_agree({k: resumed[k][0] for k in kinds}, {k: one[k][0] for k in kinds}, 0)


@pytest.mark.slow
def test_a_training_step_may_edit_its_gradient_and_is_refused_if_it_needs_the_earlier_ones():
    def edited(names, prepare=lambda trainer: trainer, **settings):
        from tests.adapters import hugging_face

        found = {}
        for name in names:
            trainer = hugging_face.make("editing", "run", save_strategy="no", **settings)
            trainer.edit, before = getattr(hugging_face, name), instep.fingerprint(trainer.model)
            try:
                prepare(trainer).train()
                found[name] = hugging_face.outcome(trainer)
            except instep.UsageError as error:
                found[name] = str(error), instep.fingerprint(trainer.model) == before
        return found

    def work():
        right, wrong = ["masking", "centring"], ["clipping", "attacking"]
        in_float32 = edited(right + wrong, instep.prepare, dropout=0.2, bf16=True, warmup_steps=0)
        return edited(right, instep.prepare), in_float32

    found, in_float32 = instep.launch(work)
    assert_agree(found, stock(edited, list(found)))
    assert [name for name in in_float32 if type(in_float32[name][0]) is dict] == list(found)
    for message, is_unchanged in (in_float32["clipping"], in_float32["attacking"]):
        assert "on_pre_optimizer_step" in message and is_unchanged


@pytest.mark.slow
def test_checkpoints_go_from_stock_to_prepared_and_back():
    expected = stock(trained, ["causal"], "stock")["causal"][0]
    assert_agree(
        prepared(2, ["causal"], "ours", resume="stock/{}/checkpoint-3")["causal"][0], expected
    )
    back = stock(functools.partial(trained, resume="ours/{}/checkpoint-6"), ["causal"], "back")
    assert_agree(back["causal"][0], expected)


@pytest.mark.slow
@pytest.mark.long
def test_bf16_agrees_to_its_rounding():
    expected = stock(functools.partial(trained, bf16=True), ["sft"], "stock")["sft"]
    assert_agree(prepared(2, ["sft"], "ours", bf16=True)["sft"][0], expected[0], 2e-3)


@pytest.mark.slow
def test_each_row_is_loaded_and_collated_once_an_epoch():
    def work():
        from tests.adapters import hugging_face

        trainer, loaded, collated = hugging_face.make("causal", "run", eval_strategy="no"), [], []
        rows, collate = list(trainer.train_dataset), trainer.data_collator

        class Counting:
            def __len__(self):
                return len(rows)

            def __getitem__(self, index):
                loaded.append(index)
                return rows[index]

        trainer.train_dataset = Counting()
        trainer.data_collator = lambda some: collated.extend(some) or collate(some)
        instep.prepare(trainer).train()
        return instep.init().gather((loaded, len(collated)))

    loaded, collated = zip(*instep.launch(work, workers=3), strict=True)
    assert sorted(index for each in loaded for index in each) == sorted([*range(47)] * 3)
    assert list(collated) == list(map(len, loaded)) and min(collated) > 20


@pytest.mark.slow
@pytest.mark.long
def test_a_run_outlasts_a_signal_and_a_kill_under_three_launchers():
    run(*under("python", 1, *SCRIPT, "causal"))
    expected = Path("fingerprint").read_text()
    shutil.rmtree("run"), os.remove("fingerprint")
    job = Running(*under("instep", 2, *SCRIPT, "causal", "--pause", 0.5))
    job.wait_for("worker 1 of step 1 ")
    os.kill(worker_pids(job.output)[1], signal.SIGTERM)
    step = int(re.search(r"saved at step (\d+), after a signal", job.finish(143))[1])
    job = Running(*under("instep", 3, *SCRIPT, "causal", "--resume", "--pause", 0.5))
    job.wait_for("worker 1 of step 8 ")
    os.kill(worker_pids(job.output)[1], signal.SIGKILL)
    output = job.finish(1)
    assert "worker 1 on" in output and f"step {step} " not in output and "Traceback" not in output
    Path("run/checkpoint-99").mkdir()  # As a kill in the middle of a save leaves it.
    run(*under("torchrun", 2, *SCRIPT, "causal", "--resume"))
    assert Path("fingerprint").read_text() == expected


@pytest.mark.slow
def test_a_signal_in_an_epochs_last_step_keeps_its_evaluation():
    def work():
        from tests.adapters import hugging_face

        class Signalling(hugging_face.hf.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step == 3:
                    signal.raise_signal(signal.SIGTERM)

        def made(folder):
            settings = {"eval_strategy": "epoch", "save_only_model": True, "num_train_epochs": 2}
            return instep.prepare(hugging_face.make("causal", folder, **settings))

        (whole := made("whole")).train()
        (stopped := made("run")).add_callback(Signalling())
        with pytest.raises(SystemExit):
            stopped.train()
        (resumed := made("run")).train(True)
        ends = map(hugging_face.outcome, (resumed, whole))
        return [(weights, [row for row in log if "eval_loss" in row]) for weights, log in ends]

    assert_agree(*instep.launch(work))


@pytest.mark.slow
def test_what_cannot_keep_the_promise_is_refused_by_name():
    def work():
        import transformers

        from tests.adapters import hugging_face

        def refusal(change=lambda trainer: None, options=(), **settings):
            change(trainer := hugging_face.make("class_weights", "run", **settings))
            with pytest.raises(instep.UsageError) as caught:
                instep.prepare(trainer, **dict(options)).train()
            return str(caught.value)

        class Annealing(hugging_face.Weighted):
            def compute_loss(self, *arguments, **options):
                return super().compute_loss(*arguments, **options) * self.seen

        class Starting(hugging_face.Weighted):
            def compute_loss(self, *arguments, **options):
                return super().compute_loss(*arguments, **options) * (1 + (self.seen > 150))

        # The one private method that the adapter overrides.
        assert "self._save_rng_state(" in Path(transformers.trainer.__file__).read_text()
        return [
            refusal(gradient_accumulation_steps=1),
            refusal(options={"global_batch": 20}),
            refusal(auto_find_batch_size=True),
            refusal(lambda trainer: setattr(trainer, "is_deepspeed_enabled", True)),
            refusal(lambda trainer: setattr(trainer, "is_fsdp_enabled", True)),
            refusal(lambda trainer: setattr(trainer, "__class__", Annealing)),
            refusal(lambda trainer: setattr(trainer, "__class__", Starting)),
        ]

    words = ["gradient_accumulation_steps=2", "multiple", "auto_find", "DeepSpeed", "FSDP"]
    for message, word in zip(instep.launch(work), [*words, *["trainer.seen"] * 2], strict=True):
        assert word in message


@pytest.mark.slow
@pytest.mark.usefixtures("namespaces")
@pytest.mark.long
def test_verify_takes_a_prepared_script_and_finds_state_in_a_global():
    assert "4 steps on 1 worker against 2" in run(
        *INSTEP, "verify", "--steps", 4, *SCRIPT, "causal"
    )
    Path("script.py").write_text(
        "import itertools, instep\nfrom tests.adapters.hugging_face import make\n"
        "trainer, calls = make('causal', 'run'), itertools.count(1)\nplain = trainer.compute_loss\n"
        "trainer.compute_loss = lambda *a, **k: plain(*a, **k) * next(calls)\n"
        "instep.prepare(trainer).train()"
    )
    assert "other weights at step" in run(*INSTEP, "verify", "--steps", 2, "script.py", status=1)
    assert not Path("run").exists()


def test_importing_instep_imports_no_framework():
    code = (
        "import instep, sys; instep.prepare; print({'transformers', 'lightning'} & {*sys.modules})"
    )
    assert run(*under("python", 1, "-c", code)).strip() == "set()"
