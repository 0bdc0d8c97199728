"""A stand-in for `subprocess` that forks Python processes from a server that has already imported the slow libraries.

A fork is a real process, with its own pipes, sockets and signals, and it imports our packages afresh. It skips the
interpreter's start and its shutdown, so a test that is about either must use `subprocess`.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from multiprocessing import connection, forkserver
from pathlib import Path
from subprocess import PIPE

import pytest

# A library that is not installed is passed over. Each fork imports pytest with this module.
PRELOADED = [
    "pytest",
    "torch",
    "transformers.modeling_utils",
    "transformers.models.auto.processing_auto",
    "lerobot.datasets",
]
# The libraries read these settings when they are imported, which is too early for a fork's own environment.
SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
# Neither CUDA nor the system libraries of macOS survive a fork.
CAN_FORK = sys.platform == "linux" and not Path("/dev/nvidiactl").exists()
# Starting a process collects the exit statuses of the others, and each status can be read only once.
EXIT_STATUSES = threading.Lock()


class Fork:
    """Runs `python [-P] -m MODULE ...` or `python SCRIPT ...`, with as much of `Popen` as the tests use."""

    def __init__(self, command, stdin=None, stdout=None, text=False, env=None, cwd=".", start_new_session=False):
        assert command[0] == sys.executable
        mode = "" if text else "b"
        self.stdin = None
        self.stdout = None
        streams = {number: os.dup(number) for number in (0, 1, 2)}
        if stdin == PIPE:
            os.close(streams[0])
            streams[0], writing = os.pipe()
            self.stdin = os.fdopen(writing, f"w{mode}")
        if stdout == PIPE:
            os.close(streams[1])
            reading, streams[1] = os.pipe()
            self.stdout = os.fdopen(reading, f"r{mode}")
        with ExitStack() as stack, EXIT_STATUSES:
            # A Connection is how multiprocessing hands a file descriptor to another process.
            ends = {number: stack.enter_context(connection.Connection(end)) for number, end in streams.items()}
            arguments = command[1:], ends, dict(os.environ if env is None else env), cwd, start_new_session
            self._process = context().Process(target=_run, args=arguments)
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with EXIT_STATUSES:
            return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        if not connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stream in self.stdout, self.stdin:
            if stream is not None:
                stream.close()
        self.wait()


Popen = Fork if CAN_FORK else subprocess.Popen


def exit_status(*arguments, **options):
    """Runs Python with these arguments to its end. Pytest shows what it printed if the test fails."""
    with Popen([sys.executable, *map(str, arguments)], **options) as process:
        try:
            return process.wait(600)
        finally:
            process.kill()


def context():
    """The `multiprocessing` context whose processes are forks. The first call starts the server."""
    forkserver.set_forkserver_preload(PRELOADED)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SETTINGS.items():
            patch.setenv(name, value)
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _run(arguments, ends, environment, folder, new_session):
    for number, end in ends.items():
        os.dup2(end.fileno(), number)
        end.close()
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    if new_session:
        os.setsid()
    # A background job inherits these signals as ignored.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "-m" in arguments[:2]:
        sys.argv = arguments[arguments.index("-m") + 1 :]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")
