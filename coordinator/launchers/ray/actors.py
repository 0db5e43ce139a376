"""The lease of the `RayActors` launcher: the ranks live in actors that the caller made."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from ...model.errors import Diagnosis, FailureKind, SpecError, unplaceable
from ...model.spec import GroupSpec
from ...model.text import name_ranks
from ...protocol.messages import Location
from . import gpus
from .actor_pool import ActorPool
from .connection import result_of
from .lease import RayLease, last_line
from .private import in_worker
from .remote import ActorInfo, become_rank, describe_actor, wait_for_release

#: How long a release waits for actors to be as they were. A busy one gets there by itself.
_SETTLE_LIMIT = 1.5


class ActorLease(RayLease):
    location = Location.ACTOR
    driver_gpu = 0  # Like an actor, the caller is expected to see its own GPU first.

    def __init__(
        self, spec: GroupSpec, pool: ActorPool, handles: Sequence[Any], *, kill: bool
    ) -> None:
        ranks = [rank for rank in range(spec.world_size) if rank != spec.driver_rank]
        if len(handles) != len(ranks):
            less = (
                "" if spec.driver_rank is None else f", which with driver_rank takes {len(ranks)}"
            )
            raise SpecError(
                f"handles has {len(handles)} actors, but world_size is {spec.world_size}{less}"
            )
        super().__init__(spec, pool, None)
        context = ray.get_runtime_context()
        in_actor = in_worker() and context.get_actor_id()
        if in_actor and context.current_actor in handles:
            raise SpecError("handles has the calling actor: make it the driver_rank instead")
        self.kill_actors = kill
        self._handles = dict(zip(ranks, handles, strict=True))
        self._attaching: dict[int, Any] = {}

    async def attach(self) -> None:
        await asyncio.wrap_future(self._executor.submit(self._attach))

    def _place(self) -> Mapping[int, str]:
        """Look before touching anything: a mistake found here costs nobody their actors."""
        asking = {rank: self._send(rank, describe_actor) for rank in self._handles}
        found: dict[int, ActorInfo] = {
            rank: _checked(rank, answer) for rank, answer in self._results(asking, _busy)
        }
        if taken := sorted(rank for rank, actor in found.items() if actor.hosts_a_rank):
            raise unplaceable(
                f"the actor for {name_ranks(taken)} is a rank of another group, and a process "
                "hosts one rank at a time",
                taken,
            )
        sizes = {rank: actor.default_group for rank, actor in found.items() if actor.default_group}
        if sizes and self._spec.process_group == "default":
            raise Diagnosis(
                f"the actor for {name_ranks(sizes)} already has a default process group, of world "
                f"size {sizes[min(sizes)]}, and this group's is {self._spec.world_size}. Set "
                'process_group="private" to open this one beside it',
                FailureKind.MISMATCH,
                sorted(sizes),
            )
        nodes = {rank: actor.node for rank, actor in found.items()}
        if self._spec.driver_rank is not None:
            nodes[self._spec.driver_rank] = self._connection.node
        self._check_nodes(nodes)
        return nodes

    def _attach(self) -> None:
        self._check_cancelled()
        for host in self.hosts:
            for rank in self._handles.keys() & host.ranks:
                self._attaching[rank] = self._send(
                    rank, become_rank, host.endpoint, host.secret, rank
                )
        for rank, answer in self._results(self._attaching, _busy):
            _checked(rank, answer)
        self._overdue = None

    def _send(self, rank: int, function: Callable[..., object], *args: object) -> Any:
        call = self._handles[rank].__ray_call__.options(max_task_retries=0, retry_exceptions=False)
        return call.remote(function, *args)

    def _environ(self, ranks: Sequence[int], environ: dict[str, str]) -> dict[str, str]:
        return gpus.restrict(environ, ())  # Only the store runs in it.

    def _unplace(self, failed: bool) -> None:
        refs = list(self._attaching.values())
        # The answer to an attach may be just behind the news that the rank sent through its agent.
        answered = set(ray.wait(refs, num_returns=len(refs), timeout=0.2)[0]) if refs else set()
        attached = []
        for rank, ref in self._attaching.items():
            if ref not in answered:
                self._withdraw(rank, ref)
            elif result_of(ref) is None:
                attached.append(rank)
        if failed and self.kill_actors:
            for rank in attached:  # The agents have killed them; this stops Ray restarting them.
                ray.kill(self._handles[rank], no_restart=True)
        elif attached:
            settling = [self._send(rank, wait_for_release) for rank in attached]
            ray.wait(settling, num_returns=len(settling), timeout=_SETTLE_LIMIT)

    def _withdraw(self, rank: int, ref: Any) -> None:
        """If the attach runs after all, it must not find the agent serving some other group."""
        ray.cancel(ref)
        self._reusable.pop(next(host.name for host in self.hosts if rank in host.ranks), None)


def _busy(ranks: Collection[int]) -> Diagnosis:
    return Diagnosis(
        f"the actor for {name_ranks(ranks)} has not answered: it is busy in a method, still in "
        "its constructor, or waiting for resources",
        FailureKind.TIMEOUT,
        sorted(ranks),
    )


def _checked(rank: int, answer: Any) -> Any:
    if not isinstance(answer, RayError):
        return answer
    if isinstance(answer, RayActorError):
        text, kind = f"the actor for rank {rank} is dead: {last_line(answer)}", FailureKind.EXIT
    elif isinstance(cause := getattr(answer, "cause", None), Diagnosis):
        text, kind = str(cause), cause.kind
    else:
        text = f"the actor for rank {rank} could not become a rank: {last_line(answer)}"
        kind = FailureKind.EXCEPTION
    raise Diagnosis(text, kind, (rank,)) from answer
