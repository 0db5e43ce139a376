"""The ways to run a job. Each blocks until the job has ended, and returns its exit status."""

import contextlib
import os
import socket
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from ..launchers.agents import expected_launch
from ..launchers.base import Launcher
from ..launchers.hosts.launcher import Hosts, coordinating_node
from ..launchers.hosts.node import NodeClient, NodeDisplay, NodeSettings
from ..launchers.hosts.rendezvous import Rendezvous, WrongToken, find_coordinator
from ..launchers.hosts.slurm_token import fetch_token, offering, own_token
from ..launchers.hosts.token import VARIABLE, find_token
from ..launchers.local import Local, agents_of
from ..model.errors import GroupError
from ..system.executors import in_thread
from .attempts import Attempts, AttemptsAcrossNodes
from .exits import FAILED
from .signals import SignalRouter
from .task import Job


def run_alone(job: Job, launcher: Launcher, master_port: int | None = None) -> int:
    """Runs a job whose ranks this one command starts, on this host or through Ray."""
    if isinstance(launcher, Local):
        agents_of(launcher).stdin = True
    signals = SignalRouter(job.signals, job.display.news)
    return signals.run(Attempts(job, signals, launcher, master_port).run())


def run_on_nodes(job: Job, rendezvous: Rendezvous, preload: tuple[str, ...] = ()) -> int:
    """Runs this node's part of a job. The rendezvous decides whether this node coordinates it."""
    count, token_file = rendezvous.nodes, rendezvous.token_file
    assert count
    if token_file or VARIABLE in os.environ:
        rendezvous = rendezvous._replace(step=None)  # The user's secret, and not the step's.
    token = own_token(rendezvous.step) if rendezvous.step else find_token(token_file)
    address = str(rendezvous.address)
    hosts = Hosts(
        address, count.most, job_id=rendezvous.job_id, token_file=token_file, preload=preload
    )
    signals = SignalRouter(job.signals, job.display.news)

    coordinating_node(hosts).token = token

    async def coordinate(listener: socket.socket) -> int:
        with offering(rendezvous.step, token) if rendezvous.step else contextlib.nullcontext():
            return await AttemptsAcrossNodes(job, signals, hosts, listener, rendezvous).run()

    expected = expected_launch(job.spec_for([job.task]), hosts)
    settings = NodeSettings(rendezvous, token, job.task.ranks, job.task, preload, expected)
    return signals.run(_take_part(settings, job.display, signals, coordinate))


def join_job(
    rendezvous: Rendezvous, ranks: int | None, display: NodeDisplay, signals: Collection[int]
) -> int:
    """Runs ranks for whatever another node coordinates. Without `ranks`, it says how many."""
    settings = NodeSettings(rendezvous, find_token(rendezvous.token_file), ranks)
    router = SignalRouter(signals, display.news)
    return router.run(_take_part(settings, display, router))


async def _take_part(
    settings: NodeSettings,
    display: NodeDisplay,
    signals: SignalRouter,
    coordinate: Callable[[socket.socket], Awaitable[int]] | None = None,
) -> int:
    """Meets the other nodes. `coordinate` gets the listening socket, if that falls to this one."""
    meeting = settings.rendezvous
    try:
        try:
            sock, listens = await find_coordinator(meeting, settings.token, display.news)
        except WrongToken:
            if meeting.step is None:
                raise
            if not (token := await in_thread("token", partial(fetch_token, meeting.step))):
                raise
            settings = settings._replace(token=token)
            sock, listens = await find_coordinator(meeting, token, display.news)
        if listens and coordinate:
            return await coordinate(sock)
        signals.client = client = NodeClient(sock, settings, display)
        return await client.run()
    except GroupError as error:
        display.failure(error.to_dict())
        return FAILED
