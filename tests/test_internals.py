import pytest
import torch

from instep import internals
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
