import torch

from instep.speedups import adam


def test_the_fused_step_is_adamws_and_leaves_no_trace_in_its_settings():
    found = []
    for step in (adam.step_fused, lambda optimizer: optimizer.step() or True):
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW([weight := torch.nn.Parameter(torch.randn(1 << 20))], 0.1)
        for _ in range(3):
            weight.grad = torch.randn_like(weight)
            assert step(optimizer)
        found.append((weight.detach(), optimizer.state_dict()))
    torch.testing.assert_close(*found)
    optimizer.param_groups[0]["foreach"] = False
    assert not adam.step_fused(optimizer)
