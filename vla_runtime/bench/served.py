"""A real `vla serve` process, for a benchmark to load."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from typing import Any

from vla_runtime.errors import EngineError


@contextmanager
def served(**options: Any) -> Iterator[dict[str, Any]]:
    """Yields what the server announced, and its `pid`. An option that is None or False is left out."""
    command = [sys.executable, "-P", "-m", "vla_runtime", "serve", "--json"]
    for name, value in options.items():
        if value is not None and value is not False:
            command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                raise EngineError("The server did not start.")
            yield json.loads(line) | {"pid": process.pid}
        finally:
            process.kill()


def request(address: str, path: str, body: dict[str, Any] | None = None) -> HTTPConnection:
    connection = HTTPConnection(address.removeprefix("http://"), timeout=600)
    key = {"Authorization": f"Bearer {os.environ.get('VLA_API_KEY')}"}  # the server has read the same variable
    connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, key)
    return connection
