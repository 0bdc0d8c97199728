"""Errors whose message is written for the user: it names the cause and the remedy."""


class InputError(ValueError):
    """A name, option or file that cannot be used."""


class EngineError(RuntimeError):
    """The engine stopped, or never answered."""
