import json
import re
import resource
import shutil
import warnings
from pathlib import Path

import pytest

import instep
from instep.report import page, reading
from instep.storage.locations import open_folder
from tests.jobs.albums import COLOURS, write_untidy
from tests.jobs.test_images import SMALL
from tests.jobs.test_jobs import job
from tests.processes import INSTEP, Running, on_all, rows, run, under
from tests.reference import adamw, cross_entropy, mlp, points

HOSTILE = '<img src=x onerror="alert(1)">$\\frac$'
# The browser is to make no connection of its own either.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
QUIET += ["--disable-sync", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]


def own_script(world, folder):
    model = mlp()
    loader, config = instep.Loader(points(40), 8), {HOSTILE: HOSTILE}
    trainer = instep.Trainer(
        world, model, adamw(model), cross_entropy, loader, run_dir=folder, config=config
    )
    for epoch in trainer.epochs(2):
        for batch in epoch:
            trainer.step(batch)
            trainer.log(**{HOSTILE: trainer.steps, "text": HOSTILE, "nothing": float("nan")})


@pytest.mark.slow
def test_chromium_shows_several_runs_with_no_error_and_no_request():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    write_untidy("data", ("train", "val"))
    job("images", 1, steps=2, **SMALL)
    accuracy = job("images", 2, **SMALL)["metrics"]["accuracy"]
    on_all(1, own_script, "<i>own")
    assert run(*INSTEP, "report", "run", "<i>own") == "run/report.html\n"

    address, events = Path("run/report.html").absolute().as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        tab = browser.new_page(viewport={"width": 360, "height": 800})
        for kind in ("console", "pageerror", "dialog"):
            tab.on(kind, lambda event: events.append(event))
        tab.on("request", lambda request: events.append(request.url))
        tab.goto(address)
        text = tab.inner_text("body")
        cells = [int(cell or 0) for cell in tab.locator(".matrix tbody td").all_inner_texts()]
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert tab.locator(".worst img").count() == 36 - sum(cells[::4])
        assert tab.locator("b, i, script").count() == 0 and tab.locator(".bar").count() == 3
        browser.close()
    assert events == [address]
    assert sum(cells) == 36 and sum(cells[::4]) / 36 == accuracy
    for words in (HOSTILE, "<i>own", *COLOURS, "extended, resized from 1", "eval/accuracy"):
        assert words in text
    assert "eval2/" not in text


@pytest.mark.slow
def test_a_run_that_is_still_going_and_then_killed_in_mid_line():
    slow = ["run", "--epochs", 50, "--pause", 0.1, "--checkpoint-every", 2]
    going = Running(*under("python", 1, "-m", "tests.exact_model", *slow))
    going.wait_for("step 9 on")
    shown = Path(page.write(["run"])).read_text()
    going.process.kill()
    going.finish(None)
    assert "running or stopped" in shown and "worker 0 on" in shown
    whole = reading.read(open_folder("run"), "run").steps
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": 1000, "lo')
    assert 0 < whole == reading.read(open_folder("run"), "run").steps


def test_an_ended_and_an_unfinished_run_share_the_rows_of_their_results():
    metrics = job("toy", 1, steps=2)["metrics"]
    Path("going").mkdir()
    Path("going/metrics.jsonl").write_text('{"step": 1, "loss": 7.5, "eval/loss": 6.5}\n')
    shown = Path(page.write(["run", "going"])).read_text()
    text = " ".join(re.sub("<.*?>", " ", shown).split())
    assert f"last training loss {rows('run')[-1]['loss']:.4g} 7.5" in text
    assert f"loss {metrics['loss']:.4g} 6.5" in text


def test_another_folder_is_refused():
    Path("photos").mkdir()
    assert "not a run's folder" in run(*INSTEP, "report", "photos", status=2)


@pytest.mark.slow
def test_huge_values_and_hundreds_of_names_make_a_small_page():
    Path("run").mkdir()
    with open("run/metrics.jsonl", "w") as log:
        for step in range(1, 400):
            row = {"step": step, "loss": (-1) ** step * 1.7e308, "beyond": 10**400}
            row |= {f"<i>{number}": step * number for number in range(300)}
            print(json.dumps(row | {"z": 1e308, "zero": 0}), file=log)
    with warnings.catch_warnings(action="error"):
        shown = Path(page.write(["run"])).read_text()
    assert len(shown) < 1.5e6 and "in units of 1e+308" in shown and "<i>" not in shown
    assert all(f"&lt;i&gt;{number}<" in shown for number in range(300))
    assert "nan" not in re.findall(r"[a-z]+", shown)


def test_a_report_that_cannot_be_written_leaves_the_old_one():
    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        page.write(["run"])

    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text('{"step": 1, "loss": 1}\n')
    old = Path(page.write(["run"])).read_bytes()
    with pytest.raises(instep.CheckpointError, match=r"report\.html: File too large"):
        instep.launch(work, workers=1)
    assert Path("run/report.html").read_bytes() == old and len(list(Path("run").iterdir())) == 2
