"""The hooks that every step has. Each decides for itself which passes it takes part in."""

from torch import nn

from instep.comm.group import Group
from instep.step.audit import DriftAudit, SplitAudit
from instep.step.collectives import SyncBatchNorms, UnevenCollectives
from instep.step.context import Hook
from instep.step.written import WrittenParameters
from instep.world import World


def hooks_for(world: World, replica: Group, model: nn.Module) -> list[Hook]:
    return [
        SyncBatchNorms(world, replica, model),
        DriftAudit(world, replica, model),
        WrittenParameters(world, replica, model),
        SplitAudit(world, replica),
        UnevenCollectives(world),  # Last, since it slows all that follows.
    ]
