"""Every public name is documented, and importing them is light."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import cbopt
import cbopt.linen
import cbopt.nnx
import cbopt.suite

HERE = Path(__file__).resolve().parent


def exported(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from exported(value)
        else:
            yield f"{module.__name__}.{name}", value


PUBLIC = dict(
    x for module in (cbopt, cbopt.linen, cbopt.nnx, cbopt.suite) for x in exported(module)
)


def test_every_name_is_documented():
    page = (HERE.parent / "docs/interface.md").read_text()
    assert [name for name in PUBLIC if f"`{name.removeprefix('cbopt.')}`" not in page] == []
    assert [name for name, value in PUBLIC.items() if not value.__doc__] == []


def test_import_loads_no_optional_library_and_makes_up_no_module():
    heavy = "{'equinox', 'flax', 'matplotlib', 'orbax', 'psutil', 'tqdm'}"
    made_up = "[n for n, x in sys.modules.items() if n.startswith('cbopt') and not x.__spec__]"
    code = f"import sys, cbopt; print(sorted({heavy} & set(sys.modules)), {made_up})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] []\n"


def test_one_file_reads_the_call_stack_and_none_starts_a_thread():
    impure = re.compile(r"currentframe|_getframe|inspect\.stack|threading|concurrent\.futures")
    hidden = re.compile(r"import gc|contextvars|jax\._src|optax\._src|\"_prim\"")
    assert not any(
        map(hidden.search, map(Path.read_text, Path(cbopt.__file__).parent.rglob("*.py")))
    )
    files = Path(cbopt.__file__).parent.rglob("*.py")
    found = {file.name for file in files if impure.search(file.read_text())}
    assert found == {"callers.py"}
