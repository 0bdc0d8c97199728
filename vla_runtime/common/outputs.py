"""Output folders. A run never overwrites another's files."""

import itertools
import os
import time
from pathlib import Path

from vla_runtime.errors import InputError

ROOT = Path("outputs")


def check_folder(out: str | Path | None, option: str = "--out") -> None:
    """Before any long work, and without making anything."""
    folder = ROOT if out is None else Path(os.path.expanduser(out))
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"Cannot write to {folder}: {existing} is not a writable folder. Choose another {option}.")
    if out is not None and folder.is_dir() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Nothing is overwritten: choose another {option}.")


def lies_in(inner: str | Path, outer: str | Path) -> bool:
    return Path(os.path.expanduser(inner)).resolve().is_relative_to(Path(os.path.expanduser(outer)).resolve())


def make_folder(out: str | Path | None, name: str) -> Path:
    """`out`, or a new folder under outputs/."""
    if out is not None:
        folder = Path(os.path.expanduser(out))
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = ROOT / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return folder
