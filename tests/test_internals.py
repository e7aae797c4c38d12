"""Each fails when torch changes a private part that instep uses."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import instep
from instep import internals
from tests.processes import on_all
from tests.reference import cross_entropy, mlp, points, sgd, train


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
