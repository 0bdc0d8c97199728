"""Keeps compiled kernels on disk. A file that is missing, damaged or another user's is compiled again.

They lie in ~/.cache/vla-runtime, or under XDG_CACHE_HOME.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

DIGEST_BYTES = 32
OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """`name` holds all that the code depends on."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "vla-runtime", "kernels")
    if not folder.is_absolute():  # there is no home
        return make()
    path = folder / hashlib.sha256(name.encode()).hexdigest()
    with (
        contextlib.suppress(OSError),
        os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file,
    ):
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & OTHERS_WRITE:
            digest, code = file.read(DIGEST_BYTES), file.read()
            if hashlib.sha256(name.encode() + code).digest() == digest:
                return code
    code = make()
    with contextlib.suppress(OSError):  # a read-only home costs only time
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder) as written:
            written.write(hashlib.sha256(name.encode() + code).digest() + code)
            written.flush()
            Path(written.name).replace(path)
    return code
