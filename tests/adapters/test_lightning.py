import functools
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import instep
from tests.adapters.comparing import assert_agree, stock
from tests.processes import INSTEP, Running, run, slow, under, worker_pids

pytestmark = pytest.mark.timeout(600)
KINDS = ["plateau", "hooks", "cosine", "own generator", "stream", "limited", "untidy", "averaged"]
KINDS += ["shuffling stream", "masking"]
SCRIPT = ["-m", "tests.adapters.lightning"]


def trained(kinds, folder, prepare=None, resumes=(None,), **options):
    from tests.adapters import lightning

    found = {}
    for kind in kinds:
        for resume in resumes:
            trainer, (model, *loaders) = lightning.make(kind, f"{folder}/{kind}", **options)
            trainer = trainer if prepare is None else instep.prepare(trainer, **prepare)
            trainer.fit(model, *loaders, ckpt_path=resume and resume.format(kind))
            held_out = loaders[1][0]
            found[kind, resume] = [
                {name: value.clone() for name, value in model.state_dict().items()},
                trainer.validate(model, held_out, verbose=False),
                trainer.test(model, held_out, verbose=False),
                trainer.predict(model, held_out),
                trainer.logger.rows,
            ]
    return found


def prepared(workers, *arguments, exact=False, **options):
    work = functools.partial(trained, *arguments, prepare={"exact": exact}, **options)
    return instep.launch(work, workers=workers)


@pytest.mark.parametrize(("kinds", "sizes"), [(KINDS[:2], [3]), slow(KINDS, [2, 3])])
def test_a_prepared_script_computes_what_the_stock_one_does(kinds, sizes):
    expected = stock(trained, kinds, "stock")
    for workers in sizes:
        assert_agree(prepared(workers, kinds, str(workers)), expected)
        listed = [sorted(p.name for p in Path(each).rglob("*")) for each in ("stock", str(workers))]
        assert listed[0] == listed[1]


@pytest.mark.slow
def test_exact_mode_has_the_same_bits_at_any_size_and_after_a_resume():
    kinds, exactly = KINDS[2:6], {"exact": True, "dropout": 0.2}
    one = prepared(1, kinds, "one", **exactly)
    assert_agree(prepared(2, kinds, "two", **exactly), one, 0)
    resumes = [f"two/{{}}/step={step}.ckpt" for step in (2, 4, 6)]
    resumed = prepared(3, kinds, "three", resumes=resumes, **exactly)
    assert_agree({k: v[0] for k, v in resumed.items()}, {k: one[k[0], None][0] for k in resumed}, 0)


@pytest.mark.slow
def test_checkpoints_go_from_stock_to_prepared_and_back():
    """In an order without draws, and back at an epoch's end: stock Lightning keeps no place."""
    expected = stock(trained, kinds := ["in order"], "stock")["in order", None][0]
    (ours,) = prepared(2, kinds, "ours", resumes=["stock/{}/step=2.ckpt"]).values()
    assert_agree(ours[0], expected)
    again = functools.partial(trained, resumes=["ours/{}/step=8.ckpt"])
    assert_agree(next(iter(stock(again, kinds, "back").values()))[0], expected)


@pytest.mark.slow
def test_a_validation_within_a_step_a_writer_and_repeated_predictions():
    def work():
        from tests.adapters import lightning

        class Writer(lightning.callbacks.BasePredictionWriter):
            def write_on_batch_end(self, trainer, module, predictions, *_):
                with open("written", "a") as file:
                    file.write("." * len(predictions))

        def noisy(rows):
            x, y = torch.utils.data.default_collate(rows)
            return None if y.tolist() == [0, 0, 0] else (x + torch.randn(()), y)

        def start(_):
            assert torch.utils.data.get_worker_info().dataset.tensors

        trainer, (model, _, held_out) = lightning.make(
            "cosine", "run", 0, [Writer()], val_check_interval=3
        )
        loader = torch.utils.data.DataLoader(
            lightning.points(53), 3, collate_fn=noisy, num_workers=1, worker_init_fn=start
        )
        instep.prepare(trainer).fit(model, loader, held_out)
        loader = torch.utils.data.DataLoader(lightning.points(21), 7, collate_fn=noisy)
        return [torch.cat(trainer.predict(model, loader)) for _ in range(2)]

    first, second = instep.launch(work)
    assert (first != second).all() and len(Path("written").read_text()) == 2 * 21


@pytest.mark.slow
@pytest.mark.long
def test_a_signal_saves_and_another_launcher_goes_on():
    run(*under("python", 1, *SCRIPT))
    expected = Path("fingerprint").read_text()
    shutil.rmtree("run"), os.remove("fingerprint")
    job = Running(*under("instep", 3, *SCRIPT, "--pause", 0.5))
    job.wait_for("worker 1 of step 4 ")
    os.kill(worker_pids(job.output)[1], signal.SIGTERM)
    assert "run/last.ckpt" in job.finish(143)
    assert "of step 3 " not in run(*under("torchrun", 2, *SCRIPT, "--resume"))
    assert Path("fingerprint").read_text() == expected


@pytest.mark.slow
def test_a_signal_in_an_epochs_last_step_loses_no_epoch():
    def work():
        from tests.adapters import lightning

        class Signalling(lightning.callbacks.Timer):
            def on_before_optimizer_step(self, trainer, *_):
                if trainer.global_step == 3:
                    signal.raise_signal(signal.SIGTERM)

        def fit(folder, more=(), resume=None):
            trainer, arguments = lightning.make("cosine", folder, 0, more)
            instep.prepare(trainer).fit(*arguments, ckpt_path=resume)
            return trainer.global_step, arguments[0].state_dict()

        with pytest.raises(SystemExit):
            fit("run", [Signalling()])
        return fit("run", resume="last"), fit("whole")

    assert_agree(*instep.launch(work))


@pytest.mark.slow
def test_rows_are_loaded_once_and_what_cannot_work_is_refused():
    def work():
        from tests.adapters import lightning

        def refusal(change=lambda model, loader: (model, loader), **options):
            with pytest.raises(instep.InstepError) as caught:
                trainer, (model, loader, _) = lightning.make("cosine", "run", **options)
                instep.prepare(trainer).fit(*change(model, loader))
            return str(caught.value)

        def manual(model, loader):
            model.automatic_optimization = False
            return model, loader

        class Twice(torch.optim.SGD):
            def step(self, closure):
                return closure(), closure()

        def twice(model, loader):
            model.configure_optimizers = lambda: Twice(model.parameters())
            return model, loader

        def clipping(model, loader):
            class Clipping(lightning.Cosine):
                def backward(self, loss):
                    loss.backward()
                    torch.nn.utils.clip_grad_norm_(self.parameters(), 5)

            model.__class__ = Clipping
            return model, loader

        def own_data(model, _):
            return model, torch.utils.data.DataLoader(
                lightning.points(50 + int(os.environ["RANK"]))
            )

        class Counting(torch.utils.data.Subset):
            def __getitems__(self, indices):
                loaded.extend(indices)
                return [self[index] for index in indices]

        trainer, (model, loader, _) = lightning.make("hooks", "run", accumulate_grad_batches=1)
        loader, loaded = torch.utils.data.DataLoader(Counting(loader.dataset, range(53)), 3), []
        instep.prepare(trainer, global_batch=12).fit(model, loader, [_[0]])
        assert trainer.global_step == 3 * 5
        return instep.init().gather(loaded), [
            refusal(accumulate_grad_batches=2),
            refusal(manual, accumulate_grad_batches=1, gradient_clip_val=None),
            refusal(strategy="ddp"),
            refusal(lambda model, loader: (model, [loader, loader])),
            refusal(own_data),
            refusal(twice),
            refusal(val_check_interval="00:00:30:00"),
            refusal(clipping),
        ]

    loaded, messages = instep.launch(work, workers=3)
    assert sorted(index for each in loaded for index in each) == sorted([*range(53)] * 3)
    words = ["accumulate_grad_batches=3", "manual", "DDPStrategy", "several loaders", "differ"]
    words += ["twice", "in time", "on_before_optimizer_step"]
    for message, word in zip(messages, words, strict=True):
        assert word in message


@pytest.mark.slow
@pytest.mark.usefixtures("namespaces")
@pytest.mark.long
def test_verify_takes_it():
    assert "8 steps on 1 worker against 2, bit for bit" in run(*INSTEP, "verify", *SCRIPT)
