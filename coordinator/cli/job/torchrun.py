"""Reads torchrun's options, in any of its spellings and from its `PET_*` variables."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...model.errors import SpecError
from ...model.text import printable

_REFUSED = {"--print-completion": "it completes torchrun's own command line"}
_SWITCHES = (
    *("--standalone", "--run-path", "--module", "--no-python", "--virtual-local-rank"),
    *_REFUSED,
)
_WITH_VALUE = (
    *("--nnodes", "--nproc-per-node", "--max-restarts", "--shutdown-timeout", "--role"),
    *("--node-rank", "--master-addr", "--master-port", "--local-addr"),
    *("--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf", "--signals-to-handle"),
    *("--log-dir", "--redirects", "--tee", "--local-ranks-filter", "--log-line-prefix-template"),
    *("--monitor-interval", "--start-method", "--exit-barrier-timeout", "--numa-binding"),
    *("--logs-specs", "--event-log-handler"),
    *("--duplicate-stdout-filters", "--duplicate-stderr-filters"),
)
_RENAMED = {"-r": "--redirects", "-t": "--tee", "--shutdown-timeout": "--grace"}
_THEIRS = {name: name not in _SWITCHES for name in (*_SWITCHES, *_WITH_VALUE, *_RENAMED)}
#: In order of precedence.
_VARIABLES = {
    **{f"PET_{name[2:].upper().replace('-', '_')}": name for name in (*_SWITCHES, *_WITH_VALUE)},
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "--shutdown-timeout",
    "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "--log-line-prefix-template",
}


@dataclass
class TorchrunOptions:
    """Whoever acts on an option takes it, so that those left over can be named."""

    values: dict[str, str] = field(default_factory=dict)
    #: By option, the variable that gave it.
    variables: dict[str, str] = field(default_factory=dict)

    def take(self, name: str) -> str | None:
        return self.values.pop(name, None)

    def unused(self) -> list[str]:
        return [printable(self.variables.get(name, name)) for name in self.values]

    def explain(self, error: SpecError) -> SpecError:
        """It names options, which the user may never have typed."""
        named = dict.fromkeys(re.findall(r"--[a-z-]+", str(error)))
        given = [(name, self.variables[name]) for name in named if name in self.variables]
        notes = [f"{name}: {each} is {printable(os.environ[each])}" for name, each in given]
        return SpecError("\n  ".join([str(error), *notes]))


def translate(words: Sequence[str], ours: Mapping[str, bool]) -> tuple[list[str], TorchrunOptions]:
    """The words for our own parser, and the options that it does not know.

    `ours` tells, for each option that it knows, whether that takes a value.
    """
    known, rest = {**_THEIRS, **ours}, iter(words)
    given: list[tuple[str, list[str]]] = []
    script: list[str] = []
    for word in rest:
        if word == "--" or not word.startswith("-"):
            script = [word, *rest]  # With its own arguments.
        else:
            given.append(_read(word, rest, known))
    theirs, kept = TorchrunOptions(), []
    for name, value in [*_read_variables({name for name, _ in given}, theirs), *given]:
        if name in _REFUSED:
            raise theirs.explain(SpecError(f"torchrun's {name} is not supported: {_REFUSED[name]}"))
        if name in _THEIRS and name not in ours:
            theirs.values[name] = "".join(value)
        else:
            kept += [name, *value]
    return [*kept, *script], theirs


def _read_variables(typed: set[str], theirs: TorchrunOptions) -> Iterator[tuple[str, list[str]]]:
    """An option that was typed beats its variable."""
    typed |= {"--nproc-per-node"} if typed & {"-n", "--ranks"} else set()
    theirs.values = {n: "" for n in os.environ if n.startswith("PET_") and n not in _VARIABLES}
    for variable, option in _VARIABLES.items():
        name, value = _RENAMED.get(option, option), os.environ.get(variable, "")
        is_off = not value.strip() or (option in _SWITCHES and value.strip() == "0")
        if not (is_off or name in typed or name in theirs.variables):
            theirs.variables[name] = variable
            yield name, [] if option in _SWITCHES else [value]


def _read(word: str, rest: Iterator[str], known: Mapping[str, bool]) -> tuple[str, list[str]]:
    """The option's full name and its value, if any. A word that we don't know stays as it is."""
    if word.startswith("--"):
        typed, joined, value = word.partition("=")
        typed = typed.replace("_", "-")
    else:
        typed, joined, value = word[:2], word[2:], word[2:].removeprefix("=")
    # As in argparse, the start of a name will do.
    names = [typed] if typed in known else [name for name in known if name.startswith(typed)]
    if len(names) != 1 or (joined and not known[names[0]]):
        return word, []
    name = _RENAMED.get(names[0], names[0])
    if joined or not known[name]:
        return name, [value] if joined else []
    if (following := next(rest, None)) is None:
        raise SpecError(f"{name} needs a value")
    return name, [following]
