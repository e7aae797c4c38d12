import copy

import pytest
import torch
from torch import nn

from instep import fingerprint


@pytest.mark.slow
def test_a_fingerprint_follows_the_values_and_nothing_else():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(1, 1).bfloat16())
    first = fingerprint(model)
    assert len(bytes.fromhex(first)) == 32
    assert fingerprint(copy.deepcopy(model).to(memory_format=torch.channels_last)) == first
    assert fingerprint(torch.compile(model)) == first
    for name in ("0.weight", "1.running_var", "1.num_batches_tracked", "2.bias"):
        changed = copy.deepcopy(model)
        changed.state_dict()[name].view(-1)[-1] += 1
        assert fingerprint(changed) != first
