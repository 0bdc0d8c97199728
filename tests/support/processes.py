"""The `vla` command, in processes of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "vla_runtime"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
ANY_PORTS = "--bind", "127.0.0.1:0", "--http", "127.0.0.1:0"


def vla(*arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, env=ENVIRONMENT, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def heed_signals():
    """A background job inherits these as ignored."""
    for ending in signal.SIGINT, signal.SIGHUP:
        signal.signal(ending, signal.SIG_DFL)


@contextmanager
def running(*arguments, **options):
    with psutil.Popen(
        [*COMMAND, *arguments], text=True, env=ENVIRONMENT, preexec_fn=heed_signals, **options
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


@contextmanager
def serving(*arguments):
    """Yields the process, with what it announced as `ready`."""
    with running("serve", "--json", *arguments, stdout=subprocess.PIPE) as process:
        process.ready = json.loads(process.stdout.readline())
        yield process


def metric(process, name, **labels):
    with closing(HTTPConnection(process.ready["http"].removeprefix("http://"), timeout=60)) as connection:
        connection.request("GET", "/metrics", headers={"Authorization": "Bearer sesame"})
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    samples = [sample for family in families for sample in family.samples]
    return sum(s.value for s in samples if s.name == f"vla_{name}" and s.labels.items() >= labels.items())


def eventually(condition, seconds=60):
    """The limit only ends a test that would hang."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result
