"""What a recording process runs. It answers with a line once it is ready, and with another if it fails."""

import pickle
import sys

from vla_runtime.common.children import Parent, lower_priority
from vla_runtime.errors import named
from vla_runtime.recording.messages import EpisodeEnd, Opening, Sink


def main() -> None:
    # A writer does not call end_with_parent, because it must finish its files after the pipe has closed.
    parent = Parent()
    lower_priority(10)  # The engine, too, goes first.
    try:
        opening: Opening = pickle.load(sys.stdin.buffer)  # the pipe is our parent's
        sink = _open(opening)
        try:
            parent.answer(ready=True)
            _feed(sink)
            if opening.hardware:
                sink.end_episode(None)
        finally:
            sink.close()
    except Exception as error:
        parent.answer(failure=named(error))


def _open(opening: Opening) -> Sink:
    if opening.sink == "dataset":
        from vla_runtime.recording.dataset import DatasetSink

        return DatasetSink(opening)
    from vla_runtime.recording.viewer import RerunSink

    return RerunSink(opening)


def _feed(sink: Sink) -> None:
    """Until the pipe closes, which it does however the run ends, SIGKILL included."""
    while True:
        try:
            message = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            return
        if isinstance(message, EpisodeEnd):
            sink.end_episode(message.outcome)
        else:
            sink.add(message)


if __name__ == "__main__":
    main()
