"""One episode of a simulator: a command for every tick, whatever the engine is doing."""

from vla_runtime.common.clock import Clock
from vla_runtime.contracts import Robot
from vla_runtime.control.controller import Controller, Pacing
from vla_runtime.control.gate import Gate
from vla_runtime.control.link import Link
from vla_runtime.control.safety import Limits
from vla_runtime.control.trace import Frame, Trace


class ControlLoop:
    """Call `tick` while the robot should run, then `stop`. No tick is skipped, since a simulator counts them."""

    def __init__(
        self, robot: Robot, link: Link, clock: Clock, pacing: Pacing, episode: int, first_request_id: int
    ) -> None:
        self._robot, self._clock, self.trace = robot, clock, Trace()
        gate = Gate(Limits(robot.spec), robot.observe().state)
        self.controller = Controller(gate, link, clock, pacing, episode, first_request_id)

    def tick(self, may_ask: bool = True) -> Frame | None:
        """Gives the tick's frame, if recording. A robot that has no task may not ask for a chunk."""
        controller, now = self.controller, len(self.trace.ticks)
        self._clock.sleep_until(controller.deadline_ns(now))
        stalled = controller.is_over(now)
        if may_ask and not stalled and (request := controller.plan(now, self._robot.observe)) is not None:
            self.trace.requests.append(request)
        record = controller.command(now, stalled)
        if controller.pacing.recording:
            controller.history.look(now, self._robot.observe)  # a stalled tick has not looked
        self._robot.send_action(record.command.copy())
        self.trace.ticks.append(record)
        return controller.frame(now, record) if controller.pacing.recording else None

    def stop(self) -> None:
        """Tells the robot to hold. A velocity would otherwise stay in force."""
        self._robot.send_action(self.controller.gate.hold())
