"""The manual's code runs, its links lead somewhere, and it names every flag and public name."""

import inspect
import re
from pathlib import Path

import click
import pytest

import instep
from instep.cli.main import instep as command
from tests.processes import outcome, run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# What the pages take for granted.
GIVEN = """
import torch, torch.nn.functional as F, instep
from torch.utils.data import TensorDataset
from tests.reference import cross_entropy as loss_fn, mlp as Net, points
train_set, test_set, weights = points(300), points(50), torch.ones(3).double()
"""
SET_UP = """
world, model = instep.init(), Net()
optimizer = torch.optim.AdamW(model.parameters())
loader = instep.Loader(train_set, 64)
def metrics(model, batch):
    return {"loss": loss_fn(model, batch)}
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def execute(code):
    exec(code, {"__name__": "page"})


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_code_runs(page):
    code = "\n".join(blocks(page, "python"))
    if "instep.launch(" in code:
        execute(code)
    else:
        instep.launch(execute, GIVEN + SET_UP + code)


def test_both_sides_of_the_readmes_diff_train_the_same_weights():
    def weights(left_out):
        (diff,) = blocks(ROOT / "README.md", "diff")
        code = "\n".join(line[1:] for line in diff.splitlines() if not line.startswith(left_out))
        names = {}
        # The two shuffle in their own ways, which a single batch makes no matter of.
        exec(
            f"{GIVEN}\ntrain_set = points(50)\nfrom torch.utils.data import DataLoader\n{code}",
            names,
        )
        return instep.init().broadcast(names["model"][0].weight.detach())

    plain, ours = instep.launch(weights, "+", workers=1), instep.launch(weights, "-", workers=3)
    assert (plain - ours).abs().max() < 1e-9


def test_the_readmes_three_runs_have_one_fingerprint_and_one_log():
    (commands,) = (block for block in blocks(ROOT / "README.md", "sh") if "kill -9" in block)
    output = run("bash", "-ec", commands)
    assert "resuming at step" in output
    one, three, resumed = re.findall(r"loss \S+ -> \S+", output)
    assert one == three == resumed
    assert outcome("runs/one") == outcome("runs/three") == outcome("runs/killed")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_reference_has_every_name_argument_and_flag():
    def flags(each):
        for parameter in each.params:
            if isinstance(parameter, click.Option) and parameter.name != "version":
                yield from parameter.opts + parameter.secondary_opts
        for inner in getattr(each, "commands", {}).values():
            yield from flags(inner)

    names = [*instep.__all__, *flags(command), *(n for n in dir(instep.Trainer) if n[0] != "_")]
    for function in (instep.init, instep.Loader, instep.Trainer, instep.DiLoCo):
        names += inspect.signature(function).parameters
    assert (
        set(names) - set(re.findall(r"[\w-]+", (ROOT / "docs/reference.md").read_text())) == set()
    )
