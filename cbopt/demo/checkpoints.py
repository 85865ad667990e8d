"""Saves a comparison in progress with orbax, and finds it again."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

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
    manager.save(step, args=ocp.args.StandardSave(tree))


def restore(manager: ocp.CheckpointManager, step: int, target: Any) -> Any:
    try:
        return manager.restore(step, args=ocp.args.StandardRestore(target))
    except Exception as error:  # orbax and tensorstore raise many kinds, the bare one among them
        cause = str(error).partition("\n")[0][:200]
        raise InputError(
            f"{manager.directory / str(step)}: damaged checkpoint ({cause}); remove it to go on "
            "from the one before"
        ) from error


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
