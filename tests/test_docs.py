"""The manual's examples run, and its links lead somewhere."""

import inspect
import re
from pathlib import Path

import pytest

import safepg_gym
from safepg_gym import plots
from safepg_gym.loop import settings
from safepg_gym.meta.registry import META_OPTIMIZERS
from safepg_gym.policies.modules import POLICY_KEYWORDS

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page):
    return re.findall(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)
    assert len(namespace) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_reference_lists_every_keyword():
    public = [getattr(safepg_gym, name) for name in safepg_gym.__all__ if name != "MetaOptimizer"]
    methods = "learn predict save load set_env from_model from_controller ask tell lose"
    public += [getattr(each, name) for each in public for name in methods.split() if hasattr(each, name)]
    public += [*META_OPTIMIZERS.values(), plots.plot_runs, plots.plot_verdict, plots.plot_tuning]
    keywords = {name for each in public for name in inspect.signature(each).parameters}
    keywords |= {*POLICY_KEYWORDS, *settings._FOREIGN_KEYWORDS, *settings._FOREIGN_POLICY_KEYWORDS}
    code = " ".join(re.findall(r"`(.*?)`", (ROOT / "docs" / "reference.md").read_text("utf-8")))
    missing = keywords - set(re.findall(r"\w+", code))
    assert missing == {"self", "kwargs", "foreign", "problem", "_init_setup_model"}
