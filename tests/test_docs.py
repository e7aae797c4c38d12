"""The manual's code runs, its links lead somewhere, and it names every flag and public name."""

import ast
import inspect
import re
import sys
from pathlib import Path

import click
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import instep
from instep.cli.main import instep as command
from tests.processes import on_all, outcome, run, slow
from tests.reference import assert_close, cross_entropy, mlp, plain_loop, points, sgd, train

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "instep"
CLASSES = ("Engine", "Trainer", "World")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# What the pages take for granted.
GIVEN = """
import torch, torch.nn.functional as F, instep
from torch.utils.data import TensorDataset
from tests.reference import cross_entropy as loss_fn, mlp as Net, points
train_set, test_set, weights = points(300), points(50), torch.ones(3).double()
"""
SET_UP = """
torch.set_default_dtype(torch.float64)
world, model = instep.init(), Net()
optimizer = torch.optim.AdamW(model.parameters())
loader = instep.Loader(train_set, 64)
def metrics(model, batch):
    return {"accuracy": model(batch[0]).argmax(1) == batch[1]}
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def execute(code):
    """The names that the code leaves, and those of its functions that were never called."""
    names, called = {"__name__": "page"}, set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code))
    try:
        exec(code, names)
    finally:
        sys.setprofile(None)
    defined = re.findall(r"^def (\w+)", code.removeprefix(GIVEN + SET_UP), re.M)
    return names, {name for name in defined if names[name].__code__ not in called}


# The reader of format.md has a test of its own.
WITH_CODE = [page for page in PAGES if blocks(page, "python") and page.name != "format.md"]


IMPORT_MUCH = ("post-training.md", "streams.md")


@pytest.mark.parametrize(
    "page", [slow(p) if p.name in IMPORT_MUCH else p for p in WITH_CODE], ids=lambda p: p.name
)
def test_the_code_runs_and_trains(page):
    def run_page(code):
        names, never_called = execute(GIVEN + SET_UP + code)
        trained = instep.fingerprint(names["model"]) != instep.fingerprint(mlp())
        return never_called, trained and (names.get("trainer") or names["engine"]).steps > 0

    code = "\n".join(blocks(page, "python"))
    if "instep.launch(" in code:
        assert "assert instep.launch(" in code
        exec(code, {"__name__": "page"})
    else:
        never_called, trained = instep.launch(run_page, code)
        assert never_called <= set(GUIDES_LOSSES) and trained


def tokens():
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(9, (12, 7), generator=generator)
    labels = ids.masked_fill(torch.arange(7) > torch.arange(12)[:, None] % 6 + 1, -100)
    return [{"input_ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)]


def tiny_language_model():
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config).double().eval()


def padded_points():
    inputs, labels = points(12).tensors
    return TensorDataset(inputs, labels.masked_fill(torch.arange(12) % 6 < 2, -100))


CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 7.0], dtype=torch.float64)
#: The guide's functions that it only defines: a model, data, and the loss in plain PyTorch.
GUIDES_LOSSES = {
    "with_ignored_tokens": (mlp, padded_points, cross_entropy),
    "with_class_weights": (
        mlp,
        lambda: points(12),
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], CLASS_WEIGHTS),
    ),
    "with_a_sum": (
        mlp,
        lambda: points(12),
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="sum"),
    ),
    "with_a_hugging_face_model": (tiny_language_model, tokens, lambda m, batch: m(**batch).loss),
}


@pytest.mark.parametrize(
    "name", [slow(name) if "hugging" in name else name for name in GUIDES_LOSSES]
)
def test_the_guides_losses_give_the_plain_loops_weights(name):
    make_model, make_data, plain_loss = GUIDES_LOSSES[name]
    (code,) = (block for block in blocks(ROOT / "docs/guide.md", "python") if name in block)

    def work(world):
        exec(code, names := {"instep": instep, "F": F, "weights": CLASS_WEIGHTS})
        model, loader = make_model(), instep.Loader(make_data(), 6, micro_batch=2)
        ours = train(instep.Trainer(world, model, sgd(model), names[name], loader))
        model = make_model()
        return ours, plain_loop(model, sgd(model), plain_loss, DataLoader(make_data(), 6))

    for ours, plain in on_all(2, work):
        assert_close([ours], plain, 1e-7)  # transformers takes its loss in float32.


@pytest.mark.slow
def test_the_manuals_balancing_loss_has_the_plain_loops_weights_and_one_set_of_bits():
    (code,) = blocks(ROOT / "docs/post-training.md", "python")
    set_up = GIVEN + "torch.set_default_dtype(torch.float64)\nworld = instep.init(exact=True)\n"

    def state(code):
        exec(set_up + code, names := {})
        return names["model"].state_dict()

    plain = """
for rows in (torch.stack(loader.dataset).split(12) * 2)[:3]:
    optimizer.zero_grad()
    balanced(model, for_each_sample(model, rows)).backward()
    optimizer.step()
"""
    expected = instep.launch(state, code.partition("trainer =")[0] + plain, workers=1)
    one, *more = (instep.launch(state, code, workers=workers) for workers in (1, 2, 3))
    assert expected["router_bias"].any()
    assert_close([one], expected, 1e-6)  # transformers normalises in float32.
    assert_close(more, one, 0)


def test_the_guides_running_total_outlasts_a_resume():
    (code,) = (each for each in blocks(ROOT / "docs/guide.md", "python") if "epoch.resumed" in each)

    def totals(folder, epochs="2"):
        names, changed = {}, code.replace("runs/c", folder).replace("(2)", f"({epochs})")
        exec(GIVEN + SET_UP + changed, names)
        return names["totals"]

    assert instep.launch(totals, "broken", "2, steps=7")["steps"] == 2
    assert instep.launch(totals, "broken") == instep.launch(totals, "unbroken")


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


@pytest.mark.slow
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


def code_by_section():
    """For each heading of the reference, the words that it and its section set as code."""
    sections = re.split(r"^(?=#+ )", (ROOT / "docs/reference.md").read_text(), flags=re.M)
    return {
        section.partition("\n")[0].lstrip("# "): set(
            re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", section)))
        )
        for section in sections
    }


def test_the_reference_has_every_name_argument_and_flag_in_its_own_section():
    def flags(each):
        for parameter in each.params:
            if isinstance(parameter, click.Option) and parameter.name != "version":
                yield from parameter.opts + parameter.secondary_opts
        for inner in getattr(each, "commands", {}).values():
            yield from flags(inner)

    def words(*names):
        """The names, their arguments, and for a class its public members and theirs."""
        for name in names:
            found = getattr(instep, name)
            members = {k: v for k, v in vars(found).items() if k[0] != "_" and name in CLASSES}
            yield from (name, *members)
            for each in [found, *members.values()]:
                if callable(each) and not name.endswith("Error") and each is not instep.World:
                    yield from set(inspect.signature(each).parameters) - {"self"}

    code = code_by_section()
    own_sections = {"`init` and `World`": ["init", "World"], "`Loader`": ["Loader"]}
    own_sections |= {"`Engine`": ["Engine"], "`Trainer`": ["Trainer"]}
    rest = set(instep.__all__).difference(*own_sections.values())
    for heading, names in (own_sections | {"Functions and values": rest}).items():
        assert set(words(*names)) - code[heading] == set(), heading
    commands = code["Commands"] | code["Launch flags"] | code["Training flags"]
    assert set(flags(command)) - commands == set()


def test_the_architecture_lists_the_files_that_use_private_parts_of_torch_or_python():
    def is_private(name):
        return name.startswith("_") and not name.startswith("__")

    trees = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    # A named tuple's methods, and `os._exit`, are public in spite of their names.
    public = {"_asdict", "_make", "_replace", "_exit", "_getframe", "_current_frames"}
    found = set()
    for path, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            elif isinstance(node, ast.Attribute):
                names = [] if ast.unparse(node.value) in ("self", "super()") else [node.attr]
            else:
                continue
            if any(map(is_private, set(names) - public)):
                found.add(str(path.relative_to(SOURCE)))
    section = (ROOT / "docs/architecture.md").read_text().partition("## Private parts")[2]
    listed = set(re.findall(r"^\| `([\w/]+\.py)`", section.partition("\n## ")[0], re.M))
    # These extend a class through its private methods.
    assert found | {"launcher/elastic.py", "adapters/hugging_face.py"} == listed
