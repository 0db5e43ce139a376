"""The ranks that reduce together."""

from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Team:
    """One member's view. The groups may be unknown to torch's registry of groups."""

    name: str
    #: This member's index in `ranks`.
    rank: int
    #: Each member's global rank.
    ranks: tuple[int, ...]
    #: Each member's host.
    hosts: tuple[int, ...]
    group: dist.ProcessGroup
    cpu_group: dist.ProcessGroup
    device: torch.device
    #: Seconds that one wait may last; may be infinite.
    timeout: float
    #: The backend of `cpu_group`, on which operations pass no dispatcher and are not recorded.
    gloo: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def neighbours(self) -> list[int]:
        """The members on this host, this one included. The first is the host's leader."""
        return [member for member, host in enumerate(self.hosts) if host == self.hosts[self.rank]]

    @property
    def leaders(self) -> list[int]:
        """The first member on each host."""
        return sorted(self.hosts.index(host) for host in set(self.hosts))
