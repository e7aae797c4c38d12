"""Each fails when torch changes a private part that instep uses."""

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

import instep
from instep import internals
from tests.processes import on_all
from tests.reference import cross_entropy, mlp, points, sgd, train


def weights_after(step, dtype, **settings):
    model, (inputs, labels) = mlp(hidden=37).to(dtype), points(9).tensors
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.03}]
    optimizer = torch.optim.SGD(groups, 0.1, **settings)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    for number in range(6):
        optimizer.zero_grad()
        cross_entropy(model, (inputs.to(dtype), labels)).backward()
        if number == 3:
            model[0].bias.grad = None
        step(optimizer)
        scheduler.step()
    return model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}],
    ids=str,
)
def test_the_bits_are_those_of_the_optimizers_own_step(dtype, fused, settings):
    ours = weights_after(internals.optimizer_step, dtype, fused=fused, **settings)
    theirs = weights_after(lambda optimizer: optimizer.step(), dtype, fused=fused, **settings)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_hooks_and_a_patched_step_still_run():
    model, heard = mlp(), []
    cross_entropy(model, points(4).tensors).backward()
    hooked, patched = (torch.optim.SGD(model.parameters(), 0.1) for _ in range(2))
    hooked.register_step_post_hook(lambda *_: heard.append("hook"))
    patched.step = lambda: heard.append("patch")
    internals.optimizer_step(hooked)
    internals.optimizer_step(patched)
    assert heard == ["hook", "patch"]


def test_a_global_hook_still_runs():
    model, heard = mlp(), []
    cross_entropy(model, points(4).tensors).backward()
    with register_optimizer_step_pre_hook(lambda *_: heard.append("hook")):
        internals.optimizer_step(torch.optim.SGD(model.parameters(), 0.1))
    assert heard == ["hook"]


def test_plain_sgd_takes_the_shortcut_unless_torch_has_renamed_its_hooks(monkeypatch):
    model, steps = mlp(), []
    cross_entropy(model, points(4).tensors).backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: steps.append(self))
    internals.optimizer_step(optimizer)
    assert steps == []
    del optimizer._optimizer_step_pre_hooks
    internals.optimizer_step(optimizer)
    assert steps == [optimizer]


def test_the_base_classes_cover_the_normalisation_layers():
    for kind in (nn.BatchNorm1d, nn.BatchNorm3d, nn.LazyBatchNorm2d, nn.SyncBatchNorm):
        assert issubclass(kind, internals.BatchNorm) and issubclass(kind, internals.NormBase)
    assert issubclass(nn.InstanceNorm2d, internals.NormBase)
    assert not issubclass(nn.InstanceNorm2d, internals.BatchNorm)


def test_the_persistent_buffers_are_those_of_the_state_dict():
    module = nn.BatchNorm1d(2, affine=False)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    module.register_buffer("absent", None)
    assert internals.persistent_buffers(module) == list(module.state_dict())


def test_a_graph_shows_what_it_saved_but_never_runs_a_checkpointed_function_again():
    calls, logits = [], torch.zeros(3, 2, requires_grad=True)

    def loss(logits):
        calls.append(None)
        return nn.functional.cross_entropy(logits, torch.tensor([0, -100, 1]))

    assert internals.saved(loss(logits).grad_fn, "total_weight") == 2
    node = checkpoint(loss, logits, use_reentrant=False).grad_fn
    assert internals.saved(node, "total_weight") is None and len(calls) == 2


def test_a_tensors_version_rises_with_a_change_in_place():
    before = internals.version(tensor := torch.ones(1))
    assert internals.version(tensor.add_(1)) > before


def test_the_profiler_shows_the_stages():
    def work(world):
        model, loader = mlp(), instep.Loader(points(8), 4)
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader, run_dir="run")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            train(trainer)
            trainer.evaluate(lambda *given: {"loss": cross_entropy(*given)}, loader)
        return {each.key for each in profile.key_averages() if each.key.startswith("instep: ")}

    stages = ("load", "forward", "backward", "reduce", "update", "save", "evaluate")
    assert on_all(1, work) == [{f"instep: {name}" for name in stages}]


def test_fused_sgd_takes_a_parameter_that_joins_later():
    def weights(step, fused):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=fused)
        for number in range(3):
            model[0].requires_grad_(number > 0)
            optimizer.zero_grad()
            cross_entropy(model, points(8)[:]).backward()
            step(optimizer)
        return model.state_dict()

    expected = weights(torch.optim.SGD.step, False)
    torch.testing.assert_close(weights(internals.optimizer_step, True), expected)
