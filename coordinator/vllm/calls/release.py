"""Holds a call's outputs back unless the ranks were in step for it. It needs no vLLM."""

from collections.abc import Hashable, Sequence
from typing import Any

from ...control.api.group import BlockingGroup, fail_group
from ...diagnosis.evidence import Verdict
from .tallies import TalliedOutput, TallyComparison


class OutputGate:
    """Every rank answers every call anyway, so its tally costs no further round trip."""

    def __init__(self, group: BlockingGroup) -> None:
        self._group = group
        self._comparison = TallyComparison()
        self._verdict: Verdict | None = None

    def release(self, name: str, kind: Hashable, replies: Sequence[TalliedOutput]) -> list[Any]:
        """The outputs by rank. Otherwise it fails the group, and raises its `GroupError`.

        A verdict is final: a later step may look right, but builds on a cache that is wrong.
        """
        tallies = [tally for _, tally in replies if tally is not None]
        if len(tallies) == len(replies) and (
            found := self._comparison.verdict(name, kind, tallies)
        ):
            self._verdict = self._verdict or found
        if self._verdict:
            # By the group's end, the report is with vLLM's front end.
            fail_group(self._group, self._verdict)
        return [output for output, _ in replies]
