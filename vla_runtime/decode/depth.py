"""The speculation option."""

from vla_runtime.decode.errors import DecodeError

MAX_DEPTH = 128


def resolve_depth(speculation: str | int) -> int | None:
    """`speculation` is "auto", "off" or a depth. None leaves the depth to the planner."""
    named = {"auto": None, "off": 0}
    text = str(speculation).strip().lower()
    if text in named:
        return named[text]
    if not (text.isdecimal() and len(text) < 9 and int(text) <= MAX_DEPTH):
        raise DecodeError(f"speculation must be auto, off or a depth from 0 to {MAX_DEPTH}, not {speculation!r}.")
    return int(text)
