"""What a recording process runs. It answers with a line once it is ready, for each episode, and if it fails."""

import contextlib
import os
import pickle
import queue
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

from vla_runtime.common.children import Parent, lower_priority
from vla_runtime.errors import InputError, named
from vla_runtime.recording.messages import BACKLOG_BYTES, TICK_BYTES, EpisodeEnd, Opening, Sink


def main() -> None:
    # A writer does not call end_with_parent, because it must finish its files after the pipe has closed.
    parent = Parent()
    lower_priority(10)  # The engine, too, goes first.
    # Python cannot shut down while a thread reads from sys.stdin, so the pipe gets a reader of its own.
    pipe = os.fdopen(0, "rb", closefd=False)
    opening: Opening = pickle.load(pipe)  # The pipe is our parent's.
    try:
        with contextlib.closing(_open(opening)) as sink:
            _tell(parent, ready=True, episodes=sink.episodes)
            _record(sink, opening, pipe, parent)
    except InputError as error:
        _tell(parent, failure=str(error))
    except Exception as error:
        code = error.errno if isinstance(error, OSError) else None
        _tell(parent, failure=opening.failure(os.strerror(code) if code else named(error)))


def _open(opening: Opening) -> Sink:
    if opening.sink == "dataset":
        from vla_runtime.recording.dataset import DatasetSink

        return DatasetSink(opening)
    from vla_runtime.recording.viewer import RerunSink

    return RerunSink(opening)


def _record(sink: Sink, opening: Opening, pipe: BinaryIO, parent: Parent) -> None:
    for message in _messages(pipe, opening):
        if isinstance(message, EpisodeEnd):
            if message.is_dropped:
                sink.drop_episode()
            else:
                sink.end_episode(message.outcome)
            _tell(parent, saved=True, episodes=sink.episodes)
        else:
            sink.add(message)
    if opening.hardware and opening.sink == "dataset":
        sink.end_episode(None)


def _messages(pipe: BinaryIO, opening: Opening) -> Iterator[Any]:
    """Until the pipe closes, which it does however the run ends, SIGKILL included.

    A thread empties the pipe while the sink is busy, so that the backlog is here, and outlives the run's process.
    """
    tick_bytes = TICK_BYTES + sum(3 * height * width for height, width in opening.robot.cameras.values())
    backlog: queue.Queue[Any] = queue.Queue(max(1, BACKLOG_BYTES // tick_bytes))

    def read() -> None:
        try:
            while True:
                backlog.put(pickle.load(pipe))
        except Exception as error:
            backlog.put(error)

    threading.Thread(target=read, name="vla-backlog", daemon=True).start()
    while not isinstance(message := backlog.get(), Exception):
        yield message
    if not isinstance(message, EOFError | pickle.UnpicklingError):
        raise message


def _tell(parent: Parent, **answer: object) -> None:
    # The parent may have been killed, and what it sent before must still be written.
    with contextlib.suppress(BrokenPipeError):
        parent.answer(**answer)


if __name__ == "__main__":
    main()
