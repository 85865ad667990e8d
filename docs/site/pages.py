"""MkDocs hooks that add the pages which are made from files outside docs/."""

import base64
import inspect
import posixpath
import re
import tempfile
from pathlib import Path

import nbclient
import nbformat
from mkdocs.structure.files import File

import cbopt
import cbopt.linen
import cbopt.nnx
import cbopt.suite

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
COPIES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
# The rest of these classes is for cbopt's own use, or is flax's.
MEMBERS = {"cbopt.extend.Step": ["weights", "when"]}


def public(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value)
        elif callable(value):
            yield f"{module.__name__}.{name}", value


NAMES = dict(
    item for module in (cbopt, cbopt.linen, cbopt.nnx, cbopt.suite) for item in public(module)
)


def reference_page(name):
    # `Health` and `health` would be one file on macOS.
    return f"reference/{name}{'-class' * inspect.isclass(NAMES[name])}.md"


def on_config(config):
    (reference,) = (section["Reference"] for section in config.nav if "Reference" in section)
    names = sorted(NAMES, key=lambda name: (name.count("."), name.lower()))
    reference.insert(1, {"By name": [{n.removeprefix("cbopt."): reference_page(n)} for n in names]})
    reference.insert(2, {"Examples": [{p.name: f"examples/{p.stem}.md"} for p in EXAMPLES]})


def on_files(files, config):
    pages = {page: (ROOT / source).read_text() for source, page in COPIES.items()}
    for path in EXAMPLES:
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{path.read_text()}```\n"
    for name, value in NAMES.items():
        options = {"heading": name, "toc_label": name, "members": MEMBERS.get(name)}
        lines = "".join(f"      {key}: {x}\n" for key, x in options.items() if x)
        source = f"{value.__module__}.{value.__qualname__}"
        pages[reference_page(name)] = f"::: {source}\n    options:\n{lines}"
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        pages |= executed(path)
    files_by_page = (File.generated(config, page, content=x) for page, x in pages.items())
    for file in files_by_page:
        files.append(file)


def executed(path):
    """A notebook's page and its pictures. A cell that fails ends the build."""
    notebook, parts, pictures = nbformat.read(path, as_version=4), [], {}
    with tempfile.TemporaryDirectory() as folder:
        nbclient.NotebookClient(notebook, timeout=900).execute(cwd=folder)
    for cell in notebook.cells:
        parts.append(f"```python\n{cell.source}\n```" if cell.cell_type == "code" else cell.source)
        for output in cell.get("outputs", ()):
            data = output.get("data", {"text/plain": output.get("text")})
            if "image/png" in data:
                name = f"{path.stem}-{len(pictures)}.png"
                pictures[f"notebooks/{name}"] = base64.b64decode(data["image/png"])
                parts.append(f"![The plot that this cell draws]({name})")
            else:
                parts.append(data.get("text/html") or f"```text\n{data['text/plain']}\n```")
    if not pictures:
        raise ValueError(f"{path.name} drew no plot.")
    return {f"notebooks/{path.stem}.md": "\n\n".join(parts), **pictures}


def on_page_markdown(markdown, page, **_):
    """Links are written for the repository, where docs/ is a folder beside the others."""
    uri = page.file.src_uri
    in_docs = uri not in COPIES.values() and not uri.startswith("notebooks/")
    folder = posixpath.dirname(f"docs/{uri}" if in_docs else uri)

    def link(match):
        target = posixpath.normpath(posixpath.join(folder, match[1]))
        target = re.sub(r"\.(py|ipynb)$", ".md", COPIES.get(target, target).removeprefix("docs/"))
        return f"]({posixpath.relpath(target, posixpath.dirname(uri) or '.')}"

    def name(match):
        full = f"cbopt.{match[1]}"
        return f"[{match[0]}]({reference_page(full)})" if full in NAMES else match[0]

    markdown = re.sub(r"\]\((?!https?:)([\w./-]+)", link, markdown)
    return re.sub(r"`([\w.]+)`", name, markdown) if uri == "interface.md" else markdown


def on_page_content(html, **_):
    return html.replace("::</p>", ":</p>")  # Docstrings introduce a rule as reStructuredText does.
