import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from instep.speedups import sgd
from tests.reference import cross_entropy, mlp, points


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
    ours = weights_after(sgd.step_any, dtype, fused=fused, **settings)
    theirs = weights_after(lambda optimizer: optimizer.step(), dtype, fused=fused, **settings)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_hooks_and_a_patched_step_still_run():
    model, heard = mlp(), []
    cross_entropy(model, points(4).tensors).backward()
    hooked, patched = (torch.optim.SGD(model.parameters(), 0.1) for _ in range(2))
    hooked.register_step_post_hook(lambda *_: heard.append("hook"))
    patched.step = lambda: heard.append("patch")
    sgd.step_any(hooked)
    sgd.step_any(patched)
    assert heard == ["hook", "patch"]


def test_a_global_hook_still_runs():
    model, heard = mlp(), []
    cross_entropy(model, points(4).tensors).backward()
    with register_optimizer_step_pre_hook(lambda *_: heard.append("hook")):
        sgd.step_any(torch.optim.SGD(model.parameters(), 0.1))
    assert heard == ["hook"]


def test_plain_sgd_takes_the_shortcut_unless_torch_has_renamed_its_hooks(monkeypatch):
    model, steps = mlp(), []
    cross_entropy(model, points(4).tensors).backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: steps.append(self))
    sgd.step_any(optimizer)
    assert steps == []
    del optimizer._optimizer_step_pre_hooks
    sgd.step_any(optimizer)
    assert steps == [optimizer]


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
    torch.testing.assert_close(weights(sgd.step_any, True), expected)
