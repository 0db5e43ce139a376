"""Rewrites torchrun's options, in any of its spellings, as those of `coordinator run`."""

import os
from collections.abc import Iterator, Mapping, Sequence

from ..model.errors import SpecError
from .exiting import complain

#: They set up torchrun's own rendezvous and agent, whose work we do without being told how.
_NEEDLESS = (
    *("--standalone", "--master-addr", "--master-port", "--local-addr"),
    *("--rdzv-backend", "--rdzv-endpoint", "--rdzv-conf"),
    *("--monitor-interval", "--start-method", "--run-path"),
)
#: The script works without them, but whoever gave one expects something of it.
_NO_EFFECT = (
    *("--log-dir", "--logs-specs", "--redirects", "--tee", "--local-ranks-filter"),
    *("--duplicate-stdout-filters", "--duplicate-stderr-filters", "--event-log-handler"),
    *("--role", "--numa-binding", "--signals-to-handle"),
)
_REFUSED = {
    "--no-python": "the script must be Python",
    "--virtual-local-rank": "each rank sees all the group's GPUs on its host",
}
_SWITCHES = ("--standalone", "--run-path", *_REFUSED)
_RENAMED = {"-r": "--redirects", "-t": "--tee", "--shutdown-timeout": "--grace"}
_THEIRS = {name: name not in _SWITCHES for name in (*_NEEDLESS, *_NO_EFFECT, *_REFUSED, *_RENAMED)}


def translate(words: Sequence[str], ours: Mapping[str, bool]) -> list[str]:
    """`ours` tells, for each of our options, whether it takes a value."""
    known, rest = {**_THEIRS, **ours}, iter(words)
    kept: list[str] = []
    for word in rest:
        if word == "--" or not word.startswith("-"):
            return [*kept, word, *rest]  # The script, and its own arguments.
        name, value = _read(word, rest, known)
        if name in _REFUSED:
            raise SpecError(f"torchrun's {name} is not supported: {_REFUSED[name]}")
        if name in _NO_EFFECT:
            complain(f"torchrun's {name} has no effect here")
        elif name not in _NEEDLESS:
            kept += [name, *value]
    return kept


def read_environment(per_node: str | None, ranks_given: bool, nodes_given: bool) -> str | None:
    """torchrun takes its options from `PET_*` too. Returns the value for `--nproc-per-node`.

    A scheduler that sets them for several nodes starts this command on each, and each would run
    the whole job alone.
    """
    alone = {"PET_NNODES": ("1", "1:1"), "PET_NODE_RANK": ("0",)}
    for name, values in () if nodes_given else alone.items():
        if (value := os.environ.get(name, "").strip()) and value not in values:
            raise SpecError(
                f"{name} is {value}, but commands on several nodes can't join one group. Run it "
                "on one node, with --ray and --nnodes; or give --nnodes 1 to run alone here"
            )
    return per_node or (None if ranks_given else os.environ.get("PET_NPROC_PER_NODE") or None)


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
