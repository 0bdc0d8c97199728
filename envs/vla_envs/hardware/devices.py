"""What LeRobot's robots and teleoperators share: types that register themselves, configurations, and pairs of arms."""

import contextlib
import dataclasses
import importlib
import pkgutil
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from vla_runtime.common.tables import check_keys
from vla_runtime.errors import InputError, one_line


def registered_types(base: Any, *packages: ModuleType) -> dict[str, Any]:
    """The subclasses of the configuration `base` by their names, from these packages and from plug-ins."""
    from lerobot.utils.import_utils import register_third_party_plugins

    for package in packages:  # A type is registered when its module is imported.
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            with contextlib.suppress(ImportError):
                importlib.import_module(module.name)
    register_third_party_plugins()
    return dict(base.get_known_choices())


def decoded(kind: Any, name: str, options: dict[str, Any], table: str) -> Any:
    """The configuration of the type `name`. `table` is what the user knows the options as."""
    import draccus

    check_keys(options, [field.name for field in dataclasses.fields(kind)], f"{table}.")
    try:
        return draccus.decode(kind, options)
    except Exception as error:  # The errors of draccus share no base class with those of the configurations.
        cause = one_line(f"{error} {error.__cause__ or ''}")
        raise InputError(f"The {table} do not fit {name}: {cause}.") from error


def parts(device: Any) -> Iterator[tuple[str, Any]]:
    """The device and its arms, each with the prefix of its features."""
    yield "", device
    for side in ("left", "right"):
        if (arm := getattr(device, f"{side}_arm", None)) is not None:
            yield f"{side}_", arm
