"""`coordinator join`, and what `coordinator run` does on all nodes but the coordinating one."""

import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

from ...launchers.hosts import slurm
from ...launchers.hosts.addresses import parse_address
from ...launchers.hosts.messages import Join
from ...launchers.hosts.node import NodeClient, NodeSettings
from ...launchers.hosts.rendezvous import find_coordinator
from ...launchers.hosts.token import find_token
from ...model.errors import GroupError
from ...model.spec import check_count
from ...protocol.messages import Launch
from ...service.config.durations import option_seconds
from ..exiting import FAILED
from ..signals import TORCHRUN_STOPS, SignalRouter, read_signals
from .display import JobDisplay
from .logs import LogSettings
from .rendezvous import Rendezvous, read_own_address
from .sizes import count_per_node
from .task import NodeTask


class Participant:
    """A node's command, which does not know yet whether it will coordinate."""

    def __init__(self, rendezvous: Rendezvous, display: JobDisplay, signals: SignalRouter) -> None:
        self._rendezvous, self._display, self._signals = rendezvous, display, signals
        self._token = find_token(rendezvous.token_file)

    def settings(
        self,
        ranks: int | None,
        task: NodeTask | None = None,
        preload: tuple[str, ...] = (),
        expected: Launch | None = None,
    ) -> NodeSettings:
        meeting = self._rendezvous
        sizes = meeting.nodes and (meeting.nodes.least, meeting.nodes.most)
        join = Join(socket.gethostname(), slurm.own_name(), meeting.node_rank, ranks, sizes, task)
        who = meeting.address, self._token, meeting.job_id
        return NodeSettings(*who, join, meeting.own_address, preload, expected)

    async def run(
        self,
        settings: NodeSettings,
        coordinate: Callable[[socket.socket], Awaitable[int]] | None = None,
    ) -> int:
        """Returns the exit status. `coordinate` gets the listening socket, if it falls to us."""
        meeting, display = self._rendezvous, self._display
        try:
            sock, listens = await find_coordinator(
                meeting.address, meeting.candidacy, self._token, meeting.limit, display.news
            )
            if listens and coordinate:
                return await coordinate(sock)
            self._signals.node = node = NodeClient(sock, settings, display)
            return await node.run()
        except GroupError as error:
            display.failure(error.to_dict())
            return FAILED


def join_job(
    address: str,
    *,
    job_id: str,
    token_file: Path | None,
    node_rank: int | None,
    per_node: str | None,
    own_address: str | None,
    timeout: str,
) -> int:
    """Returns the exit status."""
    if node_rank is not None:
        check_count("--node-rank, where 0 is the coordinating node,", node_rank)
    where, limit = parse_address("ADDRESS", address), option_seconds("--timeout", timeout)
    meeting = Rendezvous(where, job_id, token_file, limit, node_rank, read_own_address(own_address))
    signals = SignalRouter(read_signals(TORCHRUN_STOPS))
    participant = Participant(meeting, JobDisplay(LogSettings(), None), signals)
    settings = participant.settings(None if per_node is None else count_per_node(per_node))
    return signals.run(participant.run(settings))
