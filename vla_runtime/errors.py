"""Errors whose message is written for the user: it names the cause and the remedy."""


class InputError(ValueError):
    """A name, option or file that cannot be used."""


class EngineError(RuntimeError):
    """The engine stopped, or never answered."""


class DriverError(OSError):
    """A robot's driver failed before the run, or after it. During the run, the robot holds instead."""
