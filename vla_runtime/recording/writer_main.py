"""What a recording process runs. It answers with a line once it is ready, and with another if it fails."""

import os
import pickle
import sys

from vla_runtime.errors import named
from vla_runtime.recording.messages import EpisodeEnd, Opening, Sink


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace")
    os.dup2(2, 1)
    if hasattr(os, "nice"):
        os.nice(10)  # the control loop and the engine go first
    try:
        opening: Opening = pickle.load(sys.stdin.buffer)  # the pipe is our parent's
        sink = _open(opening)
        try:
            print(file=answers, flush=True)
            _feed(sink)
            if opening.hardware:
                sink.end_episode(None)
        finally:
            sink.close()
    except Exception as error:
        print(named(error), file=answers, flush=True)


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
