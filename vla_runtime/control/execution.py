"""The two ways to execute chunks."""

from vla_runtime.errors import InputError


def check_execution(execution: str) -> None:
    if execution not in ("async", "sync"):
        raise InputError(f"execution must be async or sync, not {execution!r}.")
