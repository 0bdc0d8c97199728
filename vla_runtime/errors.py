"""Errors whose message is written for the user: it names the cause and the remedy."""

MAX_QUOTED_CHARACTERS = 400


class InputError(ValueError):
    """A name, option or file that cannot be used."""


class DecodeError(ValueError):
    """A model, prompt or setting that cannot be used."""


class PromptTooLong(DecodeError):
    """The prompt leaves no room for an answer in the context, or in the KV cache."""


class EngineError(RuntimeError):
    """The engine stopped, or never answered."""


class EngineDied(EngineError):
    """Its process has ended, and gave no reason."""


class DriverError(OSError):
    """A robot's driver failed before the run, or after it. During the run, the robot holds instead."""


def one_line(message: object) -> str:
    """Another library's message, fit to stand inside a sentence of ours."""
    return " ".join(str(message).split())[:MAX_QUOTED_CHARACTERS].rstrip(".")


def first_line(error: BaseException) -> str:
    """For a library that follows the cause with advice of its own."""
    return one_line(str(error).strip().partition("\n")[0]) or type(error).__name__


def named(error: BaseException) -> str:
    """For a user's own code, where the class is often half of the news."""
    return one_line(f"{type(error).__name__}: {error}")
