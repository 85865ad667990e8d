"""The code in the manual, the examples and the notebooks runs."""

import importlib.util
import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def by_name(paths):
    return pytest.mark.parametrize("path", list(paths), ids=lambda path: path.name)


@by_name(page for page in PAGES if SNIPPET.search(page.read_text()))
def test_snippets(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(SNIPPET.findall(path.read_text())))
    assert "cbopt" in runpy.run_path(str(script), run_name="__main__")


@by_name(PAGES)
def test_links(path):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", SNIPPET.sub("", path.read_text()))
    assert [target for target in targets if not (path.parent / target).exists()] == []


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.name, marks=[pytest.mark.slow] * (path.stem in ("bdh", "ppo")))
        for path in sorted(ROOT.glob("examples/*.py"))
    ],
)
def test_examples(name, monkeypatch, capsys):
    path = ROOT / "examples" / name
    if "import gymnax" in path.read_text() and not importlib.util.find_spec("gymnax"):
        pytest.skip("gymnax is not installed; it does not accept the newest JAX")
    monkeypatch.setattr(sys, "argv", [path.name, "--steps", "3"])
    runpy.run_path(str(path), run_name="__main__")
    shown = capsys.readouterr().out
    assert shown and not re.search(r"\bnan\b", shown)


@pytest.mark.slow
@by_name(sorted(ROOT.glob("notebooks/*.ipynb")))
def test_notebooks(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=900).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
