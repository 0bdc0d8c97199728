"""Sets cattrs up to build dataclasses from plain data, and finds the mistakes in what it raises.

By itself cattrs converts what it can: it would read "abc" as three names, and a list as a table of defaults.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple, get_args, get_origin

import cattrs
from cattrs import cols, gen

Hook = Callable[[Any, Any], Any]  # It is given a plain value, and the annotation to read it as.


class WrongType(Exception):
    def __init__(self, value: object, kind: Any) -> None:
        self.value = value
        self.kind = kind


class Mistake(NamedTuple):
    path: tuple[str, ...]  # The keys that lead to it.
    error: BaseException

    @property
    def is_missing_key(self) -> bool:
        return isinstance(self.error, KeyError) and self.error.args == self.path[-1:]


def make_converter(*, forbid_extra_keys: bool, name_items: bool) -> cattrs.Converter:
    """The caller registers hooks for the scalars, which raise WrongType.

    With `name_items`, a mistake's path goes into lists and maps too, at the cost of reading on after a bad item.
    """
    converter = cattrs.Converter(forbid_extra_keys=forbid_extra_keys, detailed_validation=name_items)

    def for_dataclass(kind: Any) -> Hook:
        hook = gen.make_dict_structure_fn(kind, converter, _cattrs_detailed_validation=True)
        from_table = _only_from((dict, Mapping), hook)
        return lambda value, _: value if type(value) is kind else from_table(value, kind)

    def for_mapping(kind: Any) -> Hook:
        return _only_from((dict, Mapping), cols.mapping_structure_factory(kind, converter))

    def for_list(kind: Any) -> Hook:
        return _only_from((list, tuple), cols.list_structure_factory(kind, converter))

    def for_tuple(kind: Any) -> Hook:
        items = get_args(kind)
        length = None if items[-1] is ... else len(items)
        return _only_from((list, tuple), cols.homogenous_tuple_structure_factory(kind, converter), length)

    converter.register_structure_hook_factory(is_dataclass, for_dataclass)
    converter.register_structure_hook_factory(_is_generic(dict, Mapping), for_mapping)
    converter.register_structure_hook_factory(_is_generic(list), for_list)
    converter.register_structure_hook_factory(_is_tuple_of_one_type, for_tuple)
    return converter


def mistakes(error: BaseException, path: tuple[str, ...] = ()) -> Iterator[Mistake]:
    """cattrs raises groups within groups, and puts the key of each member into a note."""
    for note in getattr(error, "__notes__", ()):
        if isinstance(note, cattrs.AttributeValidationNote):
            path = (*path, note.name)
        elif isinstance(note, cattrs.IterableValidationNote):
            path = (*path, str(note.index))
    if isinstance(error, cattrs.BaseValidationError):
        for member in error.exceptions:
            yield from mistakes(member, path)
    else:
        # The command line prints an error's notes, and these are not for users.
        vars(error).pop("__notes__", None)
        yield Mistake(path, error)


def _only_from(containers: tuple[type, ...], hook: Hook, length: int | None = None) -> Hook:
    def guarded(value: Any, kind: Any) -> Any:
        if not isinstance(value, containers) or (length is not None and len(value) != length):  # type: ignore[arg-type]
            raise WrongType(value, kind)
        return hook(value, kind)

    return guarded


def _is_generic(*origins: Any) -> Callable[[Any], bool]:
    return lambda kind: get_origin(kind) in origins


def _is_tuple_of_one_type(kind: Any) -> bool:
    return get_origin(kind) is tuple and len(set(get_args(kind)) - {...}) == 1
