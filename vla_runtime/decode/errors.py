"""The core's error for input that it cannot use."""


class DecodeError(ValueError):
    """A model, prompt or setting that cannot be used. The message names the cause and the remedy."""


class PromptTooLong(DecodeError):
    pass
