"""The code in the manual and the examples runs. `make docs` runs the notebooks."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def by_name(paths, is_slow=lambda path: False):
    cases = [pytest.param(p, id=p.name, marks=[pytest.mark.slow] * is_slow(p)) for p in paths]
    return pytest.mark.parametrize("path", cases)


@by_name((p for p in PAGES if SNIPPET.search(p.read_text())), lambda p: p.stem != "README")
def test_snippets(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(SNIPPET.findall(path.read_text())))
    assert "cbopt" in runpy.run_path(str(script), run_name="__main__")


@by_name([*PAGES, ROOT / "CHANGELOG.md"])
def test_links(path):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", SNIPPET.sub("", path.read_text()))
    assert [target for target in targets if not (path.parent / target).exists()] == []


SHORT = {
    "new_method": ((), ""),
    "own_optimizer": ((), ""),
    "bdh": (pytest.mark.sweep, "--steps 3"),
    "brax_ppo": (pytest.mark.others, "--steps 1000 --env fast"),
    "rejax_sac": (pytest.mark.others, "--steps 600"),
    "pretrained": (
        pytest.mark.others,
        f"{ROOT}/README.md --steps 1 --tokens 8 --runs replay+plastic",
    ),
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param(path.name, options, marks=mark, id=path.name)
        for path in sorted(ROOT.glob("examples/*.py"))
        for mark, options in [SHORT.get(path.stem, (pytest.mark.slow, "--steps 3"))]
    ],
)
def test_examples(name, options, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *options.split()])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    shown = capsys.readouterr().out
    assert shown and not re.search(r"\bnan\b", shown)
