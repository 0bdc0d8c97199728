"""An engine in a child process, which ends with its parent. As a thread, it would make the control loop late."""

from dataclasses import asdict

from typing_extensions import Self

from vla_runtime.common.children import read_answer, start_child
from vla_runtime.config import EngineOptions
from vla_runtime.errors import EngineDied, InputError


class ChildEngine:
    def __init__(self, options: EngineOptions, task_planner: str | None = None) -> None:
        """`task_planner` is a text model that it serves beside the policy."""
        orders = {"options": asdict(options), "task_planner": task_planner}
        self._process = start_child("vla_runtime.server.child_main", orders)

    def endpoint(self) -> str:
        """Waits until the policy is loaded."""
        answer = read_answer(self._process)
        if answer is None:
            raise EngineDied(f"The engine ended while starting ({self._ending(self._process.wait())}).")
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
