"""Finds a request that kills the workers which run it. It needs no vLLM.

The requests that were under way at a failure are suspects until they have got further. If a group
fails again with a suspect under way, the suspects are admitted one at a time. The one that is then
under way at a further failure is the culprit.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

#: A request is cleared by so many new tokens. The first comes of computing it anew, and only the
#: second of the kind of step that it may have failed in.
_CLEARING_TOKENS = 2


class _Suspect(NamedTuple):
    #: Its tokens at the last failure, and the failures in a row that it was under way at.
    tokens: int
    failures: int


class Culprit(NamedTuple):
    request: str
    failures: int


class Suspects:
    def __init__(self) -> None:
        self._suspects: dict[str, _Suspect] = {}
        self.are_taken_singly = False

    @property
    def requests(self) -> Collection[str]:
        return self._suspects.keys()

    def note_failure(self, under_way: Mapping[str, int]) -> Culprit | None:
        """Takes the tokens of each request that was in a step. A culprit is no suspect any more."""
        again = [request for request in under_way if request in self._suspects]
        if self.are_taken_singly and len(again) == 1:
            return Culprit(again[0], self._suspects.pop(again[0]).failures + 1)
        self.are_taken_singly |= bool(again)
        for request, tokens in under_way.items():
            earlier = self._suspects.get(request)
            self._suspects[request] = _Suspect(tokens, earlier.failures + 1 if earlier else 1)
        return None

    def note_progress(self, tokens: Mapping[str, int]) -> None:
        """Takes the tokens of each suspect that has not ended."""
        self._suspects = {
            request: known
            for request, known in self._suspects.items()
            if request in tokens and tokens[request] < known.tokens + _CLEARING_TOKENS
        }
        self.are_taken_singly &= bool(self._suspects)

    def most_admitted(self, running: Collection[str]) -> int | None:
        """How many requests may run in the next step, if that is limited."""
        if not self.are_taken_singly:
            return None
        return 1 + sum(request not in self._suspects for request in running)
