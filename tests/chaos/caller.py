"""The caller in a chaos run: reads seeds, runs a group for each, and reports on a pipe."""

import asyncio
import contextlib
import faulthandler
import inspect
import json
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil

from coordinator import GroupError, Hosts, Local, testing
from tests.chaos.plan import NODES, draw

PRELOAD = ("tests.chaos.worker", "coordinator.testing.faults")


def build(daemon):
    def worker(ctx):
        from tests.chaos.worker import Worker  # It imports torch, which the caller must not need.

        return Worker(ctx, daemon)

    return worker


async def settled(value):
    """Lets one program drive both kinds of group."""
    return await value if inspect.isawaitable(value) else value


class Run:
    def __init__(self, plan, launcher, tell):
        self.plan, self.tell = plan, tell
        self.aborted = False
        self.timer = None
        self.options = {
            "worker": build(plan.daemon),
            "launcher": launcher,
            "faults": plan.faults,
            "on_event": self.hear,
        }

    def hear(self, event):
        if event.kind in ("phase_started", "failed"):
            self.reach("failed" if event.error else event.phase)

    def reach(self, moment):
        self.tell(moment=moment, at=time.monotonic())

    def calls(self, group, name):
        return group.options(timeout=self.plan.call_timeout(name))

    async def program(self, group):
        size = self.plan.spec.world_size
        if self.plan.abort_after is not None:
            self.timer = threading.Timer(self.plan.abort_after, self.abort, [group])
            self.timer.start()
        self.reach("calls")
        for _ in range(2):
            self.calls(group, "reduce").submit("reduce")
            assert await settled(self.calls(group, "reduce").call("reduce")) == [size] * size
        self.reach("stream")
        stream = self.calls(group, "tokens").stream("tokens")
        items = list(stream) if self.plan.blocking else [item async for item in stream]
        assert items == [[size] * size] * 3
        self.reach("messages")
        await settled(self.calls(group, "scatter").call("scatter"))
        self.reach("drain")
        await settled(group.drain())
        assert Path("work").stat().st_size == 2 * size, "drain() returned with work left"
        self.calls(group, "scatter").submit("scatter")
        self.reach("close")

    def abort(self, group):
        self.aborted = True
        if inspect.isawaitable(aborting := group.abort("chaos")):
            asyncio.run(aborting)

    async def run_async(self):
        async with testing.start(self.plan.spec, **self.options) as group:
            await self.program(group)
        await group.wait()

    def run_blocking(self):
        with testing.start_blocking(self.plan.spec, **self.options) as group:
            next(self.program(group).__await__(), None)  # It never has to wait for a loop.
        group.wait()

    def outcome(self):
        Path("work").write_bytes(b"")
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                self.reach("start")
                self.run_blocking() if self.plan.blocking else asyncio.run(self.run_async())
            finally:
                signal.signal(signal.SIGINT, lambda *_: None)
            return {"ending": "closed", "work": Path("work").stat().st_size}
        except GroupError as error:
            return {"ending": "failed", "error": {**error.to_dict(), "evidence": None}}
        except KeyboardInterrupt:
            return {"ending": "interrupted"}
        except Exception:
            return {"ending": "broke", "text": traceback.format_exc()}


class OnThisHost:
    """Where a caller runs its groups, and how it finds what they left."""

    def __init__(self, stack):
        self._launcher = stack.enter_context(Local(preload=PRELOAD))

    def launcher(self, plan, tell):
        return self._launcher

    def family(self):
        processes = psutil.Process().children(recursive=True)
        return [name for each in processes if (name := name_of(each))]

    def threads(self):
        return set(threading.enumerate()) - {threading.current_thread()}

    def descriptors(self):
        return psutil.Process().num_fds()

    def in_ray(self, plan, outcome):
        return []


class OnHosts(OnThisHost):
    def __init__(self, stack, address, token):
        self._launcher = stack.enter_context(
            Hosts(address, NODES, token_file=token, preload=PRELOAD)
        )
        self._own_threads = super().threads()

    def threads(self):
        return super().threads() - self._own_threads


def main(pipe, cold_share, kind, *cluster):
    def tell(**fields):
        os.write(pipe, json.dumps(fields).encode() + b"\n")

    faulthandler.register(signal.SIGUSR1)
    with contextlib.ExitStack() as stack:
        if kind == "local":
            site = OnThisHost(stack)
        elif kind == "hosts":
            site = OnHosts(stack, *cluster)
        else:
            from tests.chaos.ray_caller import SITES

            site = SITES[kind](stack, *cluster)
        descriptors = site.descriptors()
        for line in sys.stdin:
            plan = draw(int(line), cold_share, kind)
            run = Run(plan, site.launcher(plan, tell), tell)
            outcome = run.outcome()
            # At once: by the time the caller hears of the end, everything must be gone.
            outcome["family"] = site.family()
            outcome["in_ray"] = site.in_ray(plan, outcome)
            if run.timer:
                run.timer.cancel()
                run.timer.join()
            for thread in site.threads():
                thread.join(10)
            if site.threads():
                faulthandler.dump_traceback()
            tell(
                **outcome,
                aborted=run.aborted,
                fired=[fault.fired for fault in run.plan.faults],
                threads=[thread.name for thread in site.threads()],
                descriptors=site.descriptors() - descriptors,
            )


def name_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name()


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), *sys.argv[3:])
