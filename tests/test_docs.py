"""Runs each page's Python blocks in order, with short epochs, and the docstrings' examples."""

import doctest
import importlib
import pkgutil
import re

import keras
import pytest

import kerasrl_cb
from docs.make_api import reference
from tests.support import ROOT, SPACES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_code_blocks(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kerasrl_cb.training.algorithm.DEFAULT_STEPS_PER_EPOCH", 1)
    exec(compile("\n".join(blocks_of(page)), str(page), "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(kerasrl_cb.__path__, "kerasrl_cb.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert (
        sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)
    )


def test_the_reference_is_up_to_date():
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_autocomplete_on_a_policy_shows_only_documented_names():
    plain = keras.Sequential()
    plain.compile()
    names = set(dir(kerasrl_cb.PPO(**SPACES))) - {*dir(plain), *dir(keras.Model)}
    public, text = {name for name in names if not name.startswith("_")}, reference()
    assert len(public) <= 60
    assert [name for name in public if not re.search(rf"(\*\*|- )`{name}[`(]", text)] == []
