"""Keeps compiled kernels on disk. A file that is missing, damaged or another user's is compiled again."""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

DIGEST_BYTES = 32


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """`name` holds all that the code depends on."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "vla-runtime", "kernels")
    if not folder.is_absolute():  # there is no home
        return make()
    path = folder / hashlib.sha256(name.encode()).hexdigest()
    with contextlib.suppress(OSError), path.open("rb") as file:
        status, digest, code = os.fstat(file.fileno()), file.read(DIGEST_BYTES), file.read()
        is_own = status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if is_own and hashlib.sha256(code).digest() == digest:
            return code
    code = make()
    with contextlib.suppress(OSError):  # a read-only home costs only time
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder) as written:
            written.write(hashlib.sha256(code).digest() + code)
            written.flush()
            Path(written.name).replace(path)
    return code
