import json
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from agent import Optimizer, Proposal, Usage
from agent.attempts.file_mfu import with_known_mfu
from agent.commands.report.page import page as page_of
from agent.commands.report.status import standings
from agent.log.events import Judged, Proposed
from bench.result import Result
from flatstep.files.rank_files import RankFiles
from flatstep.files.stored import StoredWorkload
from tests.agent.patches import RIGHT, WRONG, Scripted
from tests.commands import run

MARKUP = '</pre><script>document.title="ran"</script><img src=x.png onerror="document.title=1"> {{ 7 * 7 }}'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.ids, self.text = [], [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.ids |= {f"#{value}" for key, value in attributes if key == "id"}
        self.links += [value for key, value in attributes if key.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def report(root, folder):
    process = run("flatstep", "report", f"runs/{folder.name}", cwd=root)
    assert process.returncode == 0 and process.stdout.strip() == str(folder / "report.html"), process.stderr
    return folder / "report.html"


@pytest.fixture
def going(root, warm):
    replies = [Proposal(f"Idea: {MARKUP}\n{MARKUP}", usage=Usage(input_tokens=1234, cost=1.5)), WRONG, RIGHT]
    with Optimizer("cpu", root=root, proposer=Scripted(*replies), rewrites=False, promote_runs=1) as optimizer:
        for _ in replies:
            optimizer.step()
        yield optimizer


@pytest.mark.slow
def test_the_page_of_a_run_that_is_going_then_done_then_long(root, going):
    log = going.log
    page = Page(report(root, log.folder).read_text())
    for part in (MARKUP, "+    return -loss, grads", log.attempts[1].feedback, "$1.50", "1 of 3", "had not ended"):
        assert part in page.text
    assert not {"script", "img", "link"} & set(page.tags) and set(page.links) <= page.ids
    assert {f"#attempt-{n}" for n in (1, 2, 3)} <= set(page.links) and page.text.count("matmuls, convolutions") == 1

    going.run()
    closing = going.measure()
    page = Page(report(root, log.folder).read_text())
    assert (
        page.text.count("matmuls, convolutions") == 2
        and f"{closing.speedup:.2f}x" in page.text
        and "not ended" not in page.text
    )

    for number in range(4, 502):
        log.append(Proposed(attempt=number, source="m", idea=f"idea {number}"))
        log.write(number, "patch.diff", "+a line of a patch\n" * 2000)
        if number < 501:
            log.append(Judged(attempt=number, result=Result(verdict="crash", feedback="no"), digest="d"))
    with (log.folder / "events.jsonl").open("a") as file:
        file.write('{"event": "jud')
    source = report(root, log.folder).read_text()
    assert source.count("<details>") == 500 and "Attempt 501 awaits" in source and len(source) < 20_000_000


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_in_a_browser_a_models_text_stays_text(root, going, tmp_path):
    flags = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path / 'browser'}", "--disable-background-networking"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom", report(root, going.log.folder).as_uri()]
    dom = subprocess.run([CHROMIUM, *flags], capture_output=True, text=True, check=True, timeout=300).stdout
    page = Page(dom)
    assert "<title>stack on cpu" in dom and MARKUP in page.text
    assert page.tags.count("details") == 3 and "svg" in page.tags and not {"script", "img"} & set(page.tags)


def test_status_the_report_and_the_header_give_a_file_the_same_mfu(root, going):
    for target, text in [("cpu_fsdp2", 'model = "llama3_tiny"'), ("cpu_tp2", "model = ")]:
        (root / "targets" / target).mkdir()
        (root / "targets" / target / "other.toml").write_text(text)
    process, promoted = run("flatstep", "status", "--json", cwd=root), going.log.attempts[-1]
    ours, fresh, broken = json.loads(process.stdout)["targets"]
    assert (ours["name"], ours["promotions"], ours["best_mfu"]) == ("stack", 1, round(promoted.mfu, 2))
    assert ours["baseline_mfu"] == round(going.gate.opening.mfu, 2)
    assert fresh["state"] == "not flattened" and "not valid TOML" in broken["state"]

    stored, again = StoredWorkload.select("cpu", root=root), going.gate.opening
    files = RankFiles.read(stored.optimized, stored.name, 1)
    assert f"{again.mfu:.2f}% to {promoted.mfu:.2f}%" in Page(page_of(going.log)).text
    assert files.header.startswith(f"# MFU: {promoted.mfu:.2f}%")
    assert with_known_mfu(again, stored, files).mfu == promoted.mfu != again.mfu
    of_another_peak = again.model_copy(update={"mfu": again.mfu / 2})
    assert with_known_mfu(of_another_peak, stored, files) == of_another_peak

    shutil.move(root / "runs", root / "moved")
    assert standings(root)[0].baseline_mfu == pytest.approx(promoted.mfu / promoted.speedup, abs=0.02)
