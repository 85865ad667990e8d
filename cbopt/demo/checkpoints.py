"""Saves a comparison in progress with orbax, and finds it again."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from cbopt.suite.errors import InputError


@contextlib.contextmanager
def open_checkpoints(folder: Path, settings: Mapping[str, Any]) -> Iterator[ocp.CheckpointManager]:
    """A manager whose steps count finished tasks. The folder must belong to these settings."""
    folder = folder.expanduser().resolve()
    _claim(folder, settings)
    # orbax renames a finished checkpoint into place, so a killed save leaves only a temporary.
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=False
    )
    with ocp.CheckpointManager(folder, options=options) as manager:
        yield manager


def save(manager: ocp.CheckpointManager, step: int, tree: Any) -> None:
    # orbax does not notice a changed byte in an array.
    manager.save(step, args=ocp.args.StandardSave(tree), custom_metadata={"crc": _checksum(tree)})


def restore(manager: ocp.CheckpointManager, step: int, target: Any) -> Any:
    try:
        tree = manager.restore(step, args=ocp.args.StandardRestore(target))
        recorded = manager.metadata(step).custom_metadata  # Version 0.1 recorded none.
        if recorded and recorded != {"crc": _checksum(tree)}:
            raise ValueError("its numbers are not those that were saved")
        return tree
    except Exception as error:  # orbax and tensorstore raise many kinds, the bare one among them
        cause = str(error).partition("\n")[0][:200]
        raise InputError(
            f"{manager.directory / str(step)}: damaged checkpoint ({cause}); remove it to go on "
            "from the one before"
        ) from error


def _checksum(tree: Any) -> int:
    return zlib.crc32(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)))


def _claim(folder: Path, settings: Mapping[str, Any]) -> None:
    record, draft = folder / "settings.json", folder / "settings.json.tmp"
    folder.mkdir(parents=True, exist_ok=True)
    if not record.exists():
        # The manager deletes numbered folders, which must not be somebody else's.
        if set(folder.iterdir()) - {draft}:
            raise InputError(f"{folder}: it holds other files; give --checkpoint a new folder")
        draft.write_text(json.dumps(settings, indent=2))
        draft.replace(record)
    try:
        saved = dict(json.loads(record.read_text()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{record}: damaged ({error}); give --checkpoint a new folder") from error
    changed = [f"{k} was {saved.get(k)}, now {v}" for k, v in settings.items() if saved.get(k) != v]
    if changed:
        raise InputError(
            f"{folder}: it belongs to another run ({'; '.join(changed)}); repeat that run's "
            "options, or give --checkpoint a new folder"
        )
