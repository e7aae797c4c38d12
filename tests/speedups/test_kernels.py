import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import instep
from instep.speedups import kernels, tuning
from tests.processes import on_all
from tests.reference import cross_entropy, sgd, train


@settings(max_examples=40)
@given(
    shape=st.sampled_from([(2, 16, 33, 35), (8, 3, 41, 40), (1, 70, 23, 22)]),
    window=st.integers(2, 4),
    stride=st.integers(1, 3),
    padding=st.integers(0, 1),
    ceil=st.booleans(),
    counts_padding=st.booleans(),
)
def test_pooling_keeps_its_bits(shape, window, stride, padding, ceil, counts_padding):
    generator, aten = torch.Generator().manual_seed(0), torch.ops.aten
    images = torch.randn(shape, generator=generator).relu()
    images.view(-1)[::97], images.view(-1)[::501] = -torch.inf, torch.nan
    options = [window] * 2, [stride] * 2, [padding] * 2
    averaging = (*options, ceil, counts_padding, None)
    gradient = torch.randn(aten.avg_pool2d(images, *averaging).shape, generator=generator)
    assert kernels._gains(images)
    for ours, usual, arguments in [
        (kernels._max_pool, aten.max_pool2d_with_indices, (images, *options, [1, 1], ceil)),
        (kernels._avg_pool, aten.avg_pool2d, (images, *averaging)),
        (kernels._avg_pool_backward, aten.avg_pool2d_backward, (gradient, images, *averaging)),
    ]:
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True, "check_stride": True}
        torch.testing.assert_close(ours(usual, *arguments), usual(*arguments), **exactly)


def test_the_kernels_are_put_in_place_and_taken_out_again():
    def results():
        torch.manual_seed(0)
        images, layer = torch.randn(4, 16, 32, 32, requires_grad=True), torch.nn.Linear(256, 600)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            pooled = F.max_pool2d(F.avg_pool2d(images, 3, 1, 1), 2)
            layer(pooled.view(64, 256)).square().mean().backward()
        return (pooled.detach(), images.grad, layer.weight.grad), [e.name for e in profile.events()]

    def work(world):
        usual = results()
        pooling = kernels.FasterPooling()
        held, kernels.OnednnProducts.are_on = kernels.OnednnProducts(), True
        replaced = results()
        del held
        pooled = results()
        del pooling
        assert results()[1] == usual[1]
        return usual, replaced, pooled

    (((usual, few), (replaced, names), (pooled, later)),) = on_all(1, work)
    torch.testing.assert_close(replaced, usual, rtol=1e-3, atol=1e-8)
    assert all(map(torch.equal, pooled, usual))
    assert later.count("aten::contiguous") == few.count("aten::contiguous") + 3
    assert [each.count("mkldnn::_linear_pointwise") for each in (few, names, later)] == [0, 3, 0]


@pytest.mark.parametrize("bias", [(600,), (64, 600), (1,)])
def test_a_product_with_any_bias(bias, monkeypatch):
    monkeypatch.setattr(kernels.OnednnProducts, "are_on", True)
    a, b, c = torch.randn(64, 256), torch.randn(256, 600), torch.randn(bias)
    torch.testing.assert_close(kernels._addmm(torch.addmm, c, a, b), a @ b + c, rtol=0, atol=1e-4)


def test_products_stay_in_place_until_their_last_holder_goes():
    def work(world):
        first, second = kernels.OnednnProducts(), kernels.OnednnProducts()
        kernels.OnednnProducts.are_on = True
        del first
        overlapping = torch.ones(855).unfold(0, 600, 1)
        results = torch.ones(2, 2) @ torch.ones(2, 2), torch.ones(64, 256) @ overlapping
        del second
        return [each.unique().item() for each in results]

    assert on_all(1, work) == [[2, 256]]


def test_products_go_through_onednn_in_the_tuned_trainers_passes_only():
    rows = torch.utils.data.TensorDataset(torch.ones(64, 256), torch.zeros(64, dtype=torch.long))

    def calls_of_onednn(function):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            function()
        return [each.name for each in profile.events()].count("mkldnn::_linear_pointwise")

    def work(world):
        def trainer(tune):
            model, loader = torch.nn.Linear(256, 600), instep.Loader(rows, 64)
            return instep.Trainer(world, model, sgd(model), cross_entropy, loader, tune=tune)

        tuning._SMALL_SECONDS, tuning._LEAST_GAIN = 0, float("inf")  # So that it is chosen.
        tuned, plain = trainer(True), trainer(False)
        return (
            calls_of_onednn(lambda: train(tuned, 1)),
            calls_of_onednn(lambda: train(plain, 1)),
            calls_of_onednn(lambda: torch.ones(64, 256) @ torch.ones(256, 600)),
        )

    ((tuned, plain, outside),) = on_all(1, work)
    assert tuned >= 2
    assert (plain, outside) == (0, 0)


def test_what_tune_changes_for_a_pass_is_not_taken_for_the_scripts_state():
    rows = torch.utils.data.TensorDataset(torch.randn(80, 3, 4, 4), torch.randint(8, (80,)))

    def work(world):
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1), torch.nn.Flatten())
        loader, calls = instep.Loader(rows, 8, micro_batch=4), []
        tuning._LEAST_GAIN = float("inf")  # So that all is chosen.
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader, tune=True)
        for batch in trainer.batches(10):
            with torch.profiler.profile(
                activities=[torch.profiler.ProfilerActivity.CPU]
            ) as profile:
                trainer.step(batch)
            calls.append([each.name for each in profile.events()].count("aten::conv2d"))
        return trainer.engine.parts.shortcuts.choices, calls

    ((choices, calls),) = on_all(1, work)
    assert tuning.POINTWISE in choices
    assert calls[1:] == [2] * 9
