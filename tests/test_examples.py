"""The demo, and the code in the README and the docs, run as written."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from matplotlib import pyplot

import jaxopt_notes as jn

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]


def test_the_demo_finds_the_saddle_and_leaves_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", str(tmp_path / "figure.png")])
    demo = runpy.run_path(str(ROOT / "examples/escape_a_saddle.py"))
    printed = capsys.readouterr().out
    assert demo["stalled"].history.train_loss[-1] == pytest.approx(2.30, abs=0.005)
    assert "A saddle" in printed
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 95
    assert pyplot.imread(tmp_path / "figure.png").std() > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if "flax" in block:
            pytest.importorskip("flax")
        exec(block, names)
    assert names["jn"] is jn


def test_every_public_name_has_an_example():
    modules = jn, jn.losses, jn.regularizers, jn.like_torch, jn.plots
    named = {name: getattr(module, name) for module in modules for name in module.__all__}
    assert [k for k, x in named.items() if x not in modules and ">>>" not in x.__doc__] == []
