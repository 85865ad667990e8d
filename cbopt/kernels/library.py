"""Loading the compiled kernels, and saying why they are not in use."""

import ctypes
import functools
import importlib.resources
import os
import warnings

import jax

STEP, MEASURE, LIFELONG, REFUSE = "cbopt_step", "cbopt_measure", "cbopt_lifelong", "cbopt_refuse"
"""The names of the library's entry points, and of their custom calls in XLA."""

FILE_NAME = "libcbopt_kernels.so"


def cpu_kernels(*, require: bool = False) -> bool:
    """Whether the optimizers use the C++ kernels for large leaves. If not, jax.numpy runs.

    They are in use if they were compiled at install time, JAX runs on the CPU, and
    `CBOPT_CPU_KERNELS` is not 0. That variable is read whenever a step is traced.

    Args:
        require: raise a `RuntimeError` that says why, instead of returning False.

    Examples:
        >>> import cbopt
        >>> cbopt.cpu_kernels() in (True, False)
        True
    """
    obstacle = _why_unwanted() or _register()
    if obstacle and require:
        raise RuntimeError(f"cbopt's CPU kernels are not in use: {obstacle}")
    return obstacle is None


def has_kernels() -> bool:
    """`cpu_kernels` for a step that would use one. It warns if they should be there and are not."""
    if _why_unwanted():
        return False
    if failure := _register():
        warnings.warn(
            f"cbopt steps more slowly without its CPU kernels: {failure} To do without them, set "
            "CBOPT_CPU_KERNELS=0.",
            RuntimeWarning,
            stacklevel=1,  # One place, so that Python shows it once.
        )
    return failure is None


def _why_unwanted() -> str | None:
    switch = os.environ.get("CBOPT_CPU_KERNELS") or "1"
    if switch not in ("0", "1"):
        raise ValueError(f"CBOPT_CPU_KERNELS must be 0 or 1; got {switch!r}.")
    if switch == "0":
        return "CBOPT_CPU_KERNELS is 0."
    if jax.default_backend() != "cpu":
        return f"JAX runs on {jax.default_backend()}."
    return None


@functools.cache
def _register() -> str | None:
    """Hands the library to XLA, once. Returns what went wrong, if anything."""
    # Not beside `__file__`: an editable install keeps built files apart from the sources.
    built = importlib.resources.files("cbopt.kernels") / FILE_NAME
    if not built.is_file():
        return "they were not built. Install a C++17 compiler, then reinstall cbopt."
    try:
        library = ctypes.CDLL(str(built))
        for name in (STEP, MEASURE, LIFELONG, REFUSE):
            entry_point = jax.ffi.pycapsule(getattr(library, name))
            jax.ffi.register_ffi_target(name, entry_point, platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        return (
            f"{built} failed to load ({error}). To rebuild it for this jaxlib, reinstall cbopt "
            "from source with pip install --force-reinstall --no-deps --no-cache-dir."
        )
    return None


# A compiled step that is loaded from a file is never traced, and needs the names all the same.
_register()
