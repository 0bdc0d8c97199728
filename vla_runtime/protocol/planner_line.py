"""A robot's questions to the task planner, which go over its link to the engine, and so under the same keys."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping

import numpy as np
import zmq

from vla_runtime.contracts import Image
from vla_runtime.control.goals import Answer, Question, choose_planner
from vla_runtime.errors import InputError
from vla_runtime.protocol import wire
from vla_runtime.protocol.channel import Channel
from vla_runtime.protocol.frames import to_planner_jpeg


class PlannerLine:
    """The control thread calls `ask` and `answer`, and the I/O thread calls `send`."""

    def __init__(self, channel: Channel, wake: Callable[[], None]) -> None:
        self._channel = channel
        self._wake = wake
        self._numbers = itertools.count(1)
        self._open = 0  # The number of the last question.
        self._unsent: deque[tuple[int, Question, dict[str, Image]]] = deque(maxlen=1)
        self._advice: wire.Advice | None = None
        channel.on_advice = self._take

    def check(self, planner: str | None) -> str:
        """Gives the name of the model that would plan, or raises InputError. Any thread may call it."""
        if wire.GOALS not in self._welcome.features:
            raise InputError("The engine's release plans no goals. Update its vla-runtime.")
        return choose_planner(planner, self._welcome.planners)

    def ask(self, question: Question, images: Mapping[str, Image]) -> None:
        """Copies the frames if the model can see, since a camera may reuse its buffer."""
        self._open = next(self._numbers)
        try:
            sees = self._welcome.planners.get(self.check(question.planner))
        except InputError as error:  # The engine may have come back with other models.
            self._advice = wire.Advice(self._open, Answer.failure(str(error), question.planner))
            return
        shown = itertools.islice(images.items(), wire.MAX_PLANNER_PICTURES if sees else 0)
        self._unsent.append((self._open, question, {name: np.array(image) for name, image in shown}))
        self._wake()

    def answer(self) -> Answer | None:
        advice = self._advice
        return advice.answer if advice is not None and advice.number == self._open else None

    def send(self) -> None:
        if not self._unsent:
            return
        number, question, images = self._unsent.popleft()
        try:
            jpegs = [zmq.Frame(to_planner_jpeg(image)) for image in images.values()]
        except (TypeError, ValueError, OSError) as error:
            self._take(wire.Advice(number, Answer.failure(f"A camera's frame is no picture ({error}).")))
            return
        self._channel.send(wire.Consult(self._channel.session, number, question, tuple(images)), jpegs)

    @property
    def _welcome(self) -> wire.Welcome:
        assert self._channel.last_welcome is not None
        return self._channel.last_welcome

    def _take(self, advice: wire.Advice) -> None:
        if advice.number == self._open:
            self._advice = advice
