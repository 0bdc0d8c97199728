"""A real `vla serve` process, for a benchmark to load."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from vla_runtime.errors import EngineError


@contextmanager
def served(**options: Any) -> Iterator[dict[str, Any]]:
    """Yields what the server announced, and its `pid`."""
    command = [sys.executable, "-P", "-m", "vla_runtime", "serve", "--json", *as_arguments(options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                raise EngineError("The server did not start.")
            yield json.loads(line) | {"pid": process.pid}
        finally:
            process.kill()


def as_arguments(options: Mapping[str, Any]) -> Iterator[str]:
    """An option that is None or False is left out."""
    for name, value in options.items():
        if name == "policy_options":
            yield from (f"--policy-option={key}={json.dumps(own)}" for key, own in value.items())
        elif value is not None and value is not False:
            yield f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")


@contextmanager
def streamed_chat(address: str, body: dict[str, Any]) -> Iterator[HTTPResponse]:
    """Leaving the block before the last line abandons the request."""
    with (
        closing(request(address, "/v1/chat/completions", body | {"stream": True})) as sent,
        sent.getresponse() as reply,
    ):
        if reply.status != 200:
            raise EngineError(f"The server refused a request: {reply.read().decode()}")
        yield reply


def request(address: str, path: str, body: dict[str, Any] | None = None) -> HTTPConnection:
    connection = HTTPConnection(address.removeprefix("http://"), timeout=600)
    key = {"Authorization": f"Bearer {os.environ.get('VLA_API_KEY')}"}  # the server has read the same variable
    connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, key)
    return connection
