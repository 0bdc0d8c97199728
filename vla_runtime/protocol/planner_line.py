"""A robot's questions to the task planner, which go over its link to the engine, and so under the same keys."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import zmq

from vla_runtime.contracts import Image
from vla_runtime.control.goals import Answer, Question, StaleQuestion, choose_planner
from vla_runtime.errors import InputError
from vla_runtime.protocol import wire
from vla_runtime.protocol.channel import Channel
from vla_runtime.protocol.frames import to_planner_jpeg


@dataclass(kw_only=True)
class Asked:
    number: int
    question: Question
    welcome: wire.Welcome  # The one that stood then. A reconnect, a failover and a swap each bring another.
    images: dict[str, Image]
    is_sent: bool = False
    answer: Answer | None = None


class PlannerLine:
    """The control thread calls `ask` and `answer`, and the I/O thread calls `send`."""

    def __init__(self, channel: Channel, wake: Callable[[], None]) -> None:
        self._channel = channel
        self._wake = wake
        self._numbers = itertools.count(1)
        self._last: Asked | None = None
        channel.on_advice = self._take

    def check(self, planner: str | None) -> str:
        """Gives the name of the model that would plan, or raises InputError. Any thread may call it."""
        if wire.GOALS not in self._welcome.features:
            raise InputError("The engine's release plans no goals. Update its vla-runtime.")
        return choose_planner(planner, self._welcome.planners)

    def ask(self, question: Question, images: Mapping[str, Image]) -> None:
        """Copies the frames if the model can see, since a camera may reuse its buffer."""
        asked = Asked(number=next(self._numbers), question=question, welcome=self._welcome, images={})
        try:
            if asked.welcome.planners.get(self.check(question.planner)):
                shown = itertools.islice(images.items(), wire.MAX_PLANNER_PICTURES)
                asked.images = {name: np.array(image) for name, image in shown}
        except InputError as error:  # The engine may have come back with other models.
            asked.answer = Answer.failure(str(error), question.planner)
        self._last = asked
        self._wake()

    def answer(self) -> Answer | None:
        assert self._last is not None
        answer = self._last.answer  # It is read first, since a swap's welcome comes before any answer that follows it.
        if self._last.welcome is not self._welcome:
            raise StaleQuestion
        return answer

    def send(self) -> None:
        """Unlike a request for a chunk, a question is not soon followed by another, so a full socket only delays it."""
        asked = self._last
        if asked is None or asked.is_sent or asked.answer is not None:
            return
        if self._channel.lost_at is not None or asked.welcome is not self._welcome:
            return
        try:
            jpegs = [zmq.Frame(to_planner_jpeg(image)) for image in asked.images.values()]
        except (TypeError, ValueError, OSError) as error:
            asked.answer = Answer.failure(f"A camera's frame is no picture ({error}).")
            return
        consult = wire.Consult(self._channel.session, asked.number, asked.question, tuple(asked.images))
        asked.is_sent = self._channel.send(consult, jpegs)

    @property
    def _welcome(self) -> wire.Welcome:
        assert self._channel.last_welcome is not None
        return self._channel.last_welcome

    def _take(self, advice: wire.Advice) -> None:
        asked = self._last
        if asked is not None and advice.number == asked.number:
            asked.answer = advice.answer
