"""Hooks a rank's operations in torch, to record them and reroute them as its spec asks."""

import contextlib

from ..probe import patches
from ..probe.engines.blocks import EngineCollectives
from ..probe.record import recorder  # noqa: F401
from ..protocol.messages import Identity, Setup
from .context import RankContext
from .reroute.groups import Introduction, ReroutedGroups
from .reroute.hooks import Rerouter
from .startup.our_store import OurStore
from .startup.rendezvous import tell_stores_apart

# This, and the import of the recorder, happen once for all ranks, before they are forked.
patches.prepare()


def install(
    ctx: RankContext,
    identity: Identity,
    setup: Setup,
    undo: contextlib.ExitStack,
    *,
    is_hosted: bool,
) -> ReroutedGroups | None:
    """Installs the hooks, and returns the groups that are rerouted, if any are.

    Each hook wraps the ones before it, so the recorder sees what the user's code has asked for.
    """
    spec, probe = setup.settings.spec, ctx._probe
    store, rerouted = OurStore(setup.store, identity), None
    if not (is_hosted and spec.process_group == "private"):  # Other groups are then its host's.
        tell_stores_apart(store, setup.settings.group, identity, probe, undo)
    if spec.custom_all_reduce == "always":
        own = Introduction(setup.settings.group, ctx.rank, identity.host_index)
        rerouter = Rerouter(own, probe.log, ctx._notice)
        rerouter.install(undo)
        rerouted = rerouter.groups
    if spec.record:
        probe.record(store.serves, lambda client: client is vars(ctx).get("store"))
    ctx._collective = EngineCollectives(probe, lambda: vars(ctx).get("device"))
    return rerouted
