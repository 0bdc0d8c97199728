"""Changes another library's behaviour for a while, where it offers no setting for that."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def overridden(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute of a module or a class, for all threads, until the block ends."""
    # This raises if a new release has dropped the attribute, when the override would silently do nothing.
    getattr(owner, name)
    before = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)  # The class inherits the attribute again.
