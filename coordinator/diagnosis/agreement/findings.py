"""What a comparison of the ranks can find, and how to say it."""

from collections.abc import Mapping
from typing import NamedTuple

from ...model.errors import FailureKind
from ...model.text import minority, name_ranks, printable
from ..evidence import AllEvidence, Verdict
from ..hangs import mismatch
from ..hangs.mismatch import Difference, Meeting, difference_in
from ..hangs.parting import describe_meeting, describe_parting
from ..hangs.sites import describe_entries
from ..hangs.wording import conjugate, name_place, tensors
from ..operations import COLLECTIVE, RAW_BYTES, RECV, SEND, Operation
from .tracks import DifferingSpan

_WRONG_NUMBERS = "The backend does not check this, so the results from there on are wrong."


class Disagreement(NamedTuple):
    """Proof that ranks have not done the same."""

    #: The first operation that differed. None if the logs no longer have it.
    met: Meeting | None
    doubt: DifferingSpan
    #: That of the group. Empty if it is unknown.
    label: str

    @property
    def is_in_kind(self) -> bool:
        """Whether they have entered different collectives, as against one with other arguments."""
        return self.met is not None and difference_in(self.met) is Difference.KIND

    def verdict(self, evidence: AllEvidence, world_size: int) -> Verdict:
        if (met := self.met) is None:
            return self._unplaced()
        if ends := _ends(met):
            return mismatch.transfer_verdict(*ends, world_size)
        found = mismatch.collective_verdict(met, evidence, world_size)
        earlier = describe_parting(evidence, found.ranks, before=met)
        lines = earlier or describe_meeting(met, found.ranks)
        hints = (*found.hints, _WRONG_NUMBERS)
        return found._replace(kind=FailureKind.MISMATCH, parting=tuple(lines), hints=hints)

    def _unplaced(self) -> Verdict:
        first, last, _, (*odd, rest) = self.doubt
        group = f" of group {self.label!r}" if self.label else ""
        summary = (
            f"{conjugate([r for side in odd for r in side], 'has given other arguments')} than "
            f"{name_ranks(rest)} to one of the collectives #{first} to #{last}{group}"
        )
        details = ("the logs no longer have that collective, only a digest of it",)
        hints = (mismatch.SAME_ARGUMENTS, _WRONG_NUMBERS)
        culprits = minority(self.doubt.certain)
        return Verdict(
            FailureKind.MISMATCH, culprits, printable(summary), details, hints, parting=()
        )


class Oddity(NamedTuple):
    """What is most likely a bug, and yet may be meant. It gets a notice."""

    #: Equal for those that the user should hear of only once.
    topic: object
    message: str
    details: tuple[str, ...]


def _ends(met: Meeting) -> tuple[int, Operation, int, Operation] | None:
    """For a transfer: the sender and its operation, and the same of the receiver."""
    roles = {entry.series.role: rank for rank, entry in met.entries.items() if entry.series}
    if COLLECTIVE in roles:
        return None
    return roles[SEND], met.entries[roles[SEND]], roles[RECV], met.entries[roles[RECV]]


def is_short(met: Meeting) -> bool:
    """Whether it is a message that leaves part of its buffer as it was, which gloo allows."""
    if not (met.used.blocking and (ends := _ends(met))):
        return False
    _, send, _, receive = ends
    return send.nbytes < receive.nbytes and not mismatch.dtypes_differ(send, receive)


def describe_short_message(met: Meeting) -> Oddity | None:
    """None for a buffer of raw bytes, which is how a message of unknown length is received."""
    ends = _ends(met)
    assert ends
    sender, send, receiver, receive = ends
    if receive.dtypes[:1] and receive.dtypes[0] in RAW_BYTES:
        return None
    message = (
        f"rank {sender} sends {tensors(send)} as message {send.sequence}, and rank {receiver} "
        f"receives it into {tensors(receive)}, whose rest keeps its old values"
    )
    details = describe_entries([([sender], send), ([receiver], receive)])
    return Oddity("short message", printable(message), tuple(details))


def describe_slip(met: Meeting, sides: Mapping[int, list[int]]) -> Oddity:
    """`sides` has the ranks that each rank of `met` stands for, the smaller side first."""
    (odd, entry), (rest, _) = shown = [(side, met.entries[rank]) for rank, side in sides.items()]
    message = (
        f"{conjugate(odd, 'has slipped')} out of step with {name_ranks(rest)} at collective "
        f"{name_place(entry, met.used)}, and different values are most likely being combined"
    )
    return Oddity(tuple(odd), printable(message), tuple(describe_entries(shown)))
