"""The public names and their signatures. Released programs rely on them: add, but never remove."""

import inspect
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


def describe(name, function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def interface():
    for name, value in PUBLIC.items():
        # Only find_units makes a FoundUnits, and the rest of a TrainState is flax's.
        if value is cbopt.FoundUnits:
            yield describe(f"{name}.without", value.without)
            yield describe(f"{name}.only", value.only)
        elif value in (cbopt.extend.Method, cbopt.extend.Step):
            methods = ("init", "gradient", "penalty", "updates", "weights", "follow")
            methods = ("move", "reset", "when") if value is cbopt.extend.Step else methods
            yield from (describe(f"{name}.{method}", getattr(value, method)) for method in methods)
        elif value is cbopt.Health:
            yield from (describe(f"{name}.{m}", getattr(value, m)) for m in ("scalars", "plot"))
        elif not callable(value):
            yield f"{name} = {value}"
        elif value is cbopt.linen.TrainState:
            yield describe(f"{name}.apply_gradients", value.apply_gradients)
        elif value is cbopt.nnx.Optimizer:
            yield describe(f"{name}.update", value.update)
        else:
            yield describe(name, value)


def test_names_and_signatures():
    assert list(interface()) == (HERE / "interface.txt").read_text().splitlines()


def test_every_name_is_documented():
    page = (HERE.parent / "docs/interface.md").read_text()
    assert [name for name in PUBLIC if f"`{name.removeprefix('cbopt.')}`" not in page] == []
    assert [name for name, value in PUBLIC.items() if not value.__doc__] == []


def test_import_loads_no_optional_library():
    heavy = "{'equinox', 'flax', 'matplotlib', 'orbax', 'psutil', 'tqdm'}"
    code = f"import sys, cbopt; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
