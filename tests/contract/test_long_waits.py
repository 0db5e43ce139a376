"""No wait of ours is cut short because it lasts longer than `Timeouts.heartbeat`."""

import signal
import sys
import threading
import time

import pytest

from coordinator import GroupError, GroupSpec, Supervisor, Timeouts

SPEC = GroupSpec(2, process_group="none", timeouts=Timeouts(heartbeat=2, grace=30))
LONGER = 3.0


@pytest.mark.parametrize("launcher_kind", ["hosts"])  # One rank is local, and one on a joined node.
@pytest.mark.parametrize("wait", ["drain", "close", "thread", "destructor", "grace"])
def test_work_at_the_end_of_a_group_is_finished(start_group, launcher, tmp_path, wait):
    def save(ctx):
        time.sleep(LONGER)
        (tmp_path / str(ctx.rank)).touch()

    class Worker:
        def __init__(self, ctx):
            self.ctx = ctx

        def arm(self):
            ctx = self.ctx
            if wait == "drain":
                ctx.peers.send(1 - ctx.rank, save)
            elif wait == "thread":
                threading.Thread(target=save, args=[ctx]).start()
            elif wait == "grace":
                signal.signal(signal.SIGTERM, lambda *_: save(ctx) or sys.exit())

        def close(self):
            if wait == "close":
                save(self.ctx)

        def __del__(self):
            if wait == "destructor":
                save(self.ctx)

    group = start_group.blocking(SPEC, worker=Worker, launcher=launcher(2))
    group.call("arm")
    group.abort() if wait == "grace" else group.close()
    assert [(tmp_path / rank).exists() for rank in "01"] == [True, True]


@pytest.mark.parametrize("launcher_kind", ["hosts"])
async def test_hosts_outlast_the_pause_before_a_restart(launcher):
    def fail(ctx):
        raise ValueError

    async with Supervisor(SPEC, launcher=launcher(2), backoff=LONGER) as supervisor:
        for _ in range(2):  # Only the second restart waits.
            with pytest.raises(GroupError, match="ValueError"):
                await supervisor.call(fail)
        assert await supervisor.call(lambda ctx: ctx.rank) == [0, 1]
        assert supervisor.restarts == 2
