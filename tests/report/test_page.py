"""The page of a real plan with made-up times, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from torch import nn

from stitch.driver.summary import plan_details
from stitch.kernels.registry import step_source
from stitch.planning.planner import make_plan
from stitch.report import figures
from stitch.report import html as page
from stitch.report.model import Report, Round, StepRow
from stitch.target.spec import Target
from tests.support import capture_module

MARKUP = "</pre></title><img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
MEASURE = """<script>addEventListener("load", () => {
  const all = selector => [...document.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  const within = (a, b) =>
    a.width > 0 && a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
  const shown = id => all(`#${id} circle`).filter(dot => within(box(dot), box(all(`#${id}`)[0]))).length;
  all("details").forEach(details => details.open = true);
  const [lines, code] = [...all(".beside")[0].children].map(box);
  document.body.textContent = JSON.stringify({
    title: document.title, text: document.body.innerText, images: document.images.length,
    fetched: performance.getEntriesByType("resource").length,
    overflows: document.documentElement.scrollWidth > innerWidth,
    dots: [shown("graph"), shown("roofline")], edges: all("#graph path").length,
    spans: all(".strip:last-child span").map(span => box(span).width),
    beside: lines.right <= code.left,
    deadLinks: all("a").map(a => a.getAttribute("href")).filter(to => !document.getElementById(to.slice(1))),
  });
})</script>"""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(256), nn.Linear(256, 1024), nn.Linear(1024, 256)

    def forward(self, x):
        x = self.norm(x)
        return x + self.down(self.up(x).relu())


@pytest.fixture(scope="module")
def rendered():
    graph = capture_module(Block().bfloat16(), [torch.randn(512, 256, dtype=torch.bfloat16)]).graph
    nodes = [replace(x, origin=replace(x.origin, code=f"{x.origin.code} # {MARKUP}")) for x in graph.nodes]
    plan = make_plan(replace(graph, nodes=tuple(nodes)), Target())
    times = {step.name: 10.0 * (place + 1) for place, step in enumerate(plan.steps)}
    rounds = [Round(kind="rewrite", diagnosis=MARKUP)]
    report = Report(verdict="pass", program=MARKUP, rounds=rounds, **plan_details(plan, times))
    sources = {name: step_source(plan, step) + MARKUP for name, step in plan.by_source.items()}
    return plan, page.render(report, plan, sources)


@pytest.mark.parametrize("width", [1300, pytest.param(500, marks=pytest.mark.slow)])
def test_a_browser_draws_every_figure_and_runs_no_text(rendered, tmp_path, width):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("needs chromium on the PATH")
    plan, text = rendered
    # The page's policy would stop the measuring script. Without it, only escaping stops the markup.
    text, policies = re.subn(r'<meta http-equiv="Content-Security-Policy".*', MEASURE, text)
    (tmp_path / "page.html").write_text(text, encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += [f"--window-size={width},900", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    command = [browser, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))

    assert (policies, seen["title"], seen["images"], seen["fetched"]) == (1, f"stitch: {MARKUP}", 0, 0)
    assert "return x + self.down(self.up(x).relu()) # " + MARKUP in seen["text"]
    assert seen["dots"] == [3, 3] and seen["edges"] == 3 and len(plan.steps) == 3
    assert [round(span / seen["spans"][0], 1) for span in seen["spans"]] == [1, 2, 3]
    assert (seen["overflows"], seen["deadLinks"], seen["beside"]) == (False, [], width > 800)


def test_a_step_at_its_floor_lies_on_the_roof_and_a_slower_one_below():
    def step(name, us):
        cost = {"flops": 770_000_000, "bytes": 1000, "floor_us": 1}
        return StepRow(name=name, source=name, strategy="", reason="", us=us, **cost)

    plot = figures.roofline([step("fast", 1), step("slow", 10)], Target())
    (fast, slow), roof, decade = plot.points, plot.roofs[0][0], plot.up[0].y - plot.up[1].y
    assert (fast.x, fast.y) == (slow.x, roof.y) and slow.y - fast.y == pytest.approx(decade, abs=0.2)
