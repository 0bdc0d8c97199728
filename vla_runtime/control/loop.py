"""One episode of a simulator: a command for every tick, whatever the engine is doing."""

from vla_runtime.contracts import Robot
from vla_runtime.control.clock import Clock
from vla_runtime.control.controller import Controller, Pacing
from vla_runtime.control.link import Link
from vla_runtime.control.trace import Trace


class ControlLoop:
    """Call `tick` while the robot should run, then `stop`. No tick is skipped, since a simulator counts them."""

    def __init__(
        self, robot: Robot, link: Link, clock: Clock, pacing: Pacing, episode: int, first_request_id: int
    ) -> None:
        self._robot, self._clock, self.trace = robot, clock, Trace()
        self.controller = Controller(robot.spec, link, clock, pacing, robot.observe().state, episode, first_request_id)

    def tick(self) -> None:
        controller, now = self.controller, len(self.trace.ticks)
        self._clock.sleep_until(controller.deadline_ns(now))
        stalled = controller.is_over(now)
        if not stalled and (request := controller.plan(now, self._robot.observe)) is not None:
            self.trace.requests.append(request)
        record = controller.command(now, stalled)
        self._robot.send_action(record.command.copy())
        self.trace.ticks.append(record)

    def stop(self) -> None:
        """Tells the robot to hold. A velocity would otherwise stay in force."""
        self._robot.send_action(self.controller.limits.hold(self.controller.last_command))
