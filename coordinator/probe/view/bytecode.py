"""What a function's bytecode refers to."""

import dis
import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CALLS = ("PRECALL", "CALL")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CONST")
#: How a `with` begins from Python 3.14 on.
_ENTERS = "LOAD_SPECIAL", "__exit__"
_FILLERS = ("EXTENDED_ARG", "PUSH_NULL", "COPY")
_HARMLESS_CALLS = ("range", "count", "open", "suppress", "no_grad", "inference_mode")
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
    rest = list(itertools.dropwhile(lambda each: each.opname in _ATTRIBUTES, following[1:]))
    if not (rest[1:] and rest[0].opname == "LOAD_CONST" and isinstance(rest[0].argval, str)):
        return None
    default = rest[1].opname.startswith("LOAD_") and rest[1].opname not in _ATTRIBUTES
    return (
        rest[0].argval if rest[1 + default :][:1] and rest[1 + default].opname in _CALLS else None
    )


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]


def _is_visible(
    instructions: Sequence[dis.Instruction], end: int, *, by_name: tuple[str, ...]
) -> bool:
    """Whether the expression that ends at this index is a variable, or makes something harmless."""
    last = instructions[end]
    if last.opname.startswith(by_name):
        return True
    if not (last.opname.startswith("CALL") and (span := last.positions)):
        return False
    # What is called begins where the call does, and its own name is loaded last.
    callee = (
        each.argval
        for each in reversed(instructions[:end])
        if each.opname in (*_GLOBALS, *_ATTRIBUTES) and (each.positions or span)[::2] == span[::2]
    )
    return next(callee, None) in _HARMLESS_CALLS


@lru_cache(1024)
def hidden_values(code: CodeType) -> list[range]:
    """The offsets at which a frame of this code may hold an object that no variable shows.

    That is what a `for` loops over, and what a `with` will leave. The block of a `with` is taken to
    last to the function's end.
    """
    instructions, found = _instructions(code), []
    for index, each in enumerate(instructions):
        if each.opname == "FOR_ITER" and not _is_visible(
            instructions, index - 2, by_name=_VARIABLES
        ):
            found.append(range(each.offset, each.argval))
        enters = each.opname == "BEFORE_WITH" or (each.opname, each.argrepr) == _ENTERS
        if enters and not _is_visible(instructions, index - 1, by_name=("LOAD_",)):
            found.append(range(each.offset, len(code.co_code)))
    return found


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
        instructions = _instructions(code)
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
