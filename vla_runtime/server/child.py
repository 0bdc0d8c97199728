"""An engine in a child process, which ends with its parent. As a thread, it would make the control loop late."""

import json
import subprocess
import sys
from dataclasses import asdict
from typing import Self

from vla_runtime.config import EngineOptions
from vla_runtime.errors import EngineDied, InputError


class ChildEngine:
    def __init__(self, options: EngineOptions) -> None:
        command = [sys.executable, "-P", "-m", "vla_runtime.server.child_main", json.dumps(asdict(options))]
        # In a session of its own, so that Ctrl-C reaches only the parent, which holds the robot first.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)

    def endpoint(self) -> str:
        """Waits until the policy is loaded."""
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise EngineDied(f"The engine ended while starting ({self._ending(self._process.wait())}).")
        answer = json.loads(line)
        if "refusal" in answer:
            raise InputError(answer["refusal"])
        return str(answer["endpoint"])

    def check_alive(self) -> None:
        if (code := self._process.poll()) is not None:
            raise EngineDied(f"The engine process died ({self._ending(code)}).")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:  # closes the pipes and waits
            self._process.kill()  # it has nothing to save, and may be frozen

    @staticmethod
    def _ending(code: int) -> str:
        return f"signal {-code}" if code < 0 else f"exit status {code}"
