"""Turns the ranks' results into a client's answer: all of them, or one rank's."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...model.text import group_ranks, name_ranks, shorten
from ..config.schema import HttpTable
from ..targets import Unencodable
from .replies import HttpError

_MOST_SHOWN = 4


class ReplyRule(NamedTuple):
    #: The rank whose result alone the client gets.
    reply_from: int | None = None
    require_equal: bool = False

    @classmethod
    def of(cls, http: HttpTable, asked: str | None, size: int) -> "ReplyRule":
        """`asked` is a request's `?reply_from=`, which overrides the file. Raises a 400."""
        if asked is None:
            return cls(http.reply_from, http.require_equal_replies)
        if asked == "all":
            return cls(None, http.require_equal_replies)
        if not (asked.isdecimal() and len(asked) < 10 and int(asked) < size):
            problem = f"reply_from must be a rank from 0 to {size - 1}, or all"
            raise HttpError(400, f"{problem}, not {shorten(asked, 60)!r}")
        return cls(int(asked), http.require_equal_replies)

    @property
    def only_sender(self) -> int | None:
        """The one rank whose result has to travel, if the others' are not needed."""
        return None if self.require_equal else self.reply_from

    def body(self, results: Any) -> bytes:
        """`results` is a list by rank, or the result of `only_sender`. Raises a 500."""
        if self.only_sender is not None:
            return b'{"result":%b}' % _encoded(self.only_sender, results)
        encoded = [_encoded(rank, result) for rank, result in enumerate(results)]
        if self.require_equal:
            _check_equal(encoded)
        if self.reply_from is not None:
            return b'{"result":%b}' % encoded[self.reply_from]
        return b'{"results":[%b]}' % b",".join(encoded)


def _encoded(rank: int, result: bytes | Unencodable) -> bytes:
    if isinstance(result, Unencodable):
        raise HttpError(500, f"rank {rank}'s result can't be sent: {shorten(result.reason)}")
    return result


def _check_equal(encoded: Sequence[bytes]) -> None:
    if len(distinct := set(encoded)) == 1:
        return
    # The order of an object's keys is no difference.
    canonical = {each: json.dumps(json.loads(each), sort_keys=True) for each in distinct}
    subsets = group_ranks(dict(enumerate(encoded)), canonical.__getitem__)
    if len(subsets) > 1:
        shown = list(subsets.items())[:_MOST_SHOWN]
        gave = "; ".join(f"{name_ranks(ranks)} gave {shorten(text, 80)}" for text, ranks in shown)
        message = f"the ranks' answers differ (http.require_equal_replies): {gave}"
        raise HttpError(500, message, differing=list(subsets.values()))
