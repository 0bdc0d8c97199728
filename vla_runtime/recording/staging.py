"""Changes a folder only by renaming whole files into it, so that no crash and no full disk leaves half a file."""

import errno
import fcntl
import logging
import os
import shutil
from pathlib import Path

from vla_runtime.errors import InputError
from vla_runtime.recording.messages import STAGING


class Staging:
    """The only writer of `root`. Making one changes nothing in that folder."""

    def __init__(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self._root = root
        self._folder = root / STAGING
        # The lock is on the folder itself, so there is no lock file, and the system frees it however we end.
        self._lock = os.open(root, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.unlock()
            raise InputError(f"Another run is writing to {root}. Wait for it, or choose another --record.") from None
        except OSError as error:  # Some network file systems have no locks.
            logging.getLogger(__name__).warning("%s cannot be locked (%s). Keep other runs out.", root, error.strerror)

    def path(self, name: str) -> Path:
        """Where to write what will become `name`. The suffix hides it from searches for a dataset's files."""
        self._folder.mkdir(exist_ok=True)
        return self._folder / f"{name.replace('/', '-')}.part"

    def write(self, name: str, content: bytes) -> str:
        self.path(name).write_bytes(content)
        return name

    def publish(self, names: list[str]) -> None:
        """The files appear in this order. Whatever takes time or space is done before the first of them does."""
        moves = {self.path(name): self._root / name for name in names}
        for staged, target in moves.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            sync(staged)
        for staged, target in moves.items():
            staged.replace(target)
        for folder in {folder for name in names for folder in Path(name).parents}:
            sync(self._root / folder)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def unlock(self) -> None:
        os.close(self._lock)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
