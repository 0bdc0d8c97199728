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

import forks
import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "vla_runtime"]
SEARCH_PATH = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(SEARCH_PATH)}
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
def killed_at_exit(process):
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def running(*arguments, **options):
    command = [*COMMAND, *arguments]
    return killed_at_exit(psutil.Popen(command, text=True, env=ENVIRONMENT, preexec_fn=heed_signals, **options))


@contextmanager
def serving(*arguments, forked=True):
    """Yields the process, with what it announced as `ready`. A forked server need not wait for torch to import."""
    arguments = "serve", "--json", *arguments
    if forked:
        started = killed_at_exit(
            forks.Popen([*COMMAND, *arguments], text=True, env=ENVIRONMENT, stdout=subprocess.PIPE)
        )
    else:
        started = running(*arguments, stdout=subprocess.PIPE)
    with started as process:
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
