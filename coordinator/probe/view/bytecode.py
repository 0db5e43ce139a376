"""What a function's bytecode refers to."""

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CALLS = ("PRECALL", "CALL")
#: These pass on a name that some other code has used.
_FORWARDING = ("__getattr__", "__getattribute__", "__setattr__")


class References(NamedTuple):
    """Those of a function, and of the functions and classes that it defines."""

    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]
    #: It calls `getattr` with a name that it works out as it runs; and does so on `self`.
    has_computed_names: bool
    picks_own_method: bool


def _constant_name(following: Sequence[dis.Instruction]) -> str | None:
    """For the instructions after `getattr` is loaded: the name in `getattr(a.b, "name", c)`."""
    rest = [each for each in following[1:] if each.opname not in (*_ATTRIBUTES, "PUSH_NULL")]
    if not (rest and rest[0].opname == "LOAD_CONST" and isinstance(rest[0].argval, str)):
        return None
    return rest[0].argval if any(each.opname in _CALLS for each in rest[1:3]) else None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


@lru_cache(8192)
def references(outermost: CodeType) -> References:
    names, attributes, imports = set[str](), set[str](), set[str]()
    is_computed = is_own = False
    for code in _nested(outermost):
        instructions = [
            each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"
        ]
        for index, each in enumerate(instructions):
            if each.opname in _ATTRIBUTES:
                attributes.add(each.argval)
            elif each.opname == "IMPORT_NAME":
                imports.add(each.argval)
            elif each.opname in _GLOBALS and each.argval != "getattr":
                names.add(each.argval)
            elif each.opname in _GLOBALS:
                following = instructions[index + 1 : index + 10]
                if name := _constant_name(following):
                    attributes.add(name)
                elif code.co_name not in _FORWARDING:
                    is_computed = True
                    # From Python 3.13 one instruction may load two variables.
                    is_own |= following[0].argrepr.partition(",")[0] == "self"
    return References(
        frozenset(names), frozenset(attributes), frozenset(imports), is_computed, is_own
    )
