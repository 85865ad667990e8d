"""Saves a comparison in progress with orbax, and finds it again."""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from cbopt._core.paths import PyTree
from cbopt.comparison.errors import InputError

_ELSEWHERE = "checkpoint to a new folder"
_EARLIER = (
    "an earlier release began this comparison, and its methods have changed since; finish it with "
    f"that release, or {_ELSEWHERE}"
)


def local_folder(given: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which would become a folder named `gs:` that ends with the machine."""
    # pathlib has made one slash of the two, if the URL has been through it.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(given)):
        raise InputError(
            f"{os.fspath(given)}: checkpoints go to a local folder, and this is a URL; mount the "
            "bucket and give that path, or copy a local folder there"
        )
    return Path(given).expanduser().resolve()


@contextlib.contextmanager
def open_checkpoints(folder: Path, settings: Mapping[str, Any]) -> Iterator[ocp.CheckpointManager]:
    """A manager whose steps count finished pieces. The folder must belong to these settings."""
    folder = local_folder(folder)
    _claim(folder, settings)
    # orbax renames a finished checkpoint into place, so a killed save leaves only a temporary.
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=False
    )
    with ocp.CheckpointManager(folder, options=options) as manager:
        yield manager


def save(manager: ocp.CheckpointManager, step: int, tree: PyTree) -> None:
    # By position, since a user's model may be any tree. orbax takes no empty array.
    arrays = {str(i): x for i, x in enumerate(map(_plain, jax.tree.leaves(tree))) if x.size}
    # orbax does not notice a changed byte in an array.
    record = {"crc": checksum([arrays[name] for name in sorted(arrays)])}
    manager.save(step, args=ocp.args.StandardSave(arrays), custom_metadata=record)


def restore(manager: ocp.CheckpointManager, step: int, target: PyTree) -> PyTree:
    """A tree like `target`. Its numpy arrays may have any shape, and the rest must fit."""
    leaves, structure = jax.tree.flatten(target)
    try:
        arrays = manager.restore(step, args=ocp.args.StandardRestore())
        if "curves" in arrays:
            raise InputError(f"{manager.directory}: {_EARLIER}")
        if arrays.keys() != {str(i) for i, x in enumerate(leaves) if np.size(x)}:
            raise ValueError("it holds other arrays")
        found = checksum([arrays[name] for name in sorted(arrays)])
        if manager.metadata(step).custom_metadata != {"crc": found}:
            raise ValueError("its numbers are not those that were saved")
        filled = [_like(x, arrays[str(i)]) if np.size(x) else x for i, x in enumerate(leaves)]
    except InputError:
        raise
    except Exception as error:  # orbax and tensorstore raise many kinds, the bare one among them
        cause = str(error).partition("\n")[0][:200]
        raise InputError(
            f"{manager.directory / str(step)}: damaged checkpoint ({cause}); remove it to go on "
            "from the one before"
        ) from error
    return jax.tree.unflatten(structure, filled)


def checksum(tree: PyTree, start: int = 0) -> int:
    for leaf in jax.tree.leaves(tree):
        start = zlib.crc32(_plain(leaf).tobytes(), start)
    return start


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _plain(x: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(x) if _is_key(x) else x)


def _like(target: Any, saved: Any) -> Any:
    if not isinstance(target, jax.Array):
        return np.asarray(saved)
    if _is_key(target):
        saved = jax.random.wrap_key_data(saved, impl=jax.random.key_impl(target))
    if (saved.shape, saved.dtype) != (target.shape, target.dtype):
        raise ValueError(f"it has {saved.dtype}{saved.shape} for {target.dtype}{target.shape}")
    return jnp.copy(jax.device_put(saved, target.sharding if target.committed else None))


def _claim(folder: Path, settings: Mapping[str, Any]) -> None:
    record, draft = folder / "settings.json", folder / "settings.json.tmp"
    folder.mkdir(parents=True, exist_ok=True)
    if not record.exists():
        # The manager deletes numbered folders, which must not be somebody else's.
        if set(folder.iterdir()) - {draft}:
            raise InputError(f"{folder}: it holds other files; {_ELSEWHERE}")
        draft.write_text(json.dumps(settings, indent=2))
        draft.replace(record)
    try:
        saved = dict(json.loads(record.read_text()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{record}: damaged ({error}); {_ELSEWHERE}") from error
    if saved.get("format", 0) < settings.get("format", 0):
        raise InputError(f"{folder}: {_EARLIER}")
    changed = [f"{k} was {saved.get(k)}, now {v}" for k, v in settings.items() if saved.get(k) != v]
    if changed:
        raise InputError(
            f"{folder}: it belongs to another run ({'; '.join(changed)}); repeat that run's "
            f"options, or {_ELSEWHERE}"
        )
