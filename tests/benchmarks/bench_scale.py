"""What a start costs the coordinator at 1,024 and 16,384 simulated ranks, 8 on each host.

A simulation records what the hosts say, as frames. Those are then played to a fresh state machine,
so the figures hold decoding, deciding and encoding, but neither the simulator nor any socket. Each
answer has a frame of its own, which is the worst case: a real agent batches them.
"""

import gc
import io
import random
import time
import tracemalloc
from functools import partial

from coordinator.protocol.commands import Send
from coordinator.protocol.machine import Machine
from coordinator.testing.simulator.simulation import Simulation
from coordinator.wire.frames import Reader, encode
from tests.benchmarks.measure import Row
from tests.testing.simulator.scenarios import healthy

SMALL, LARGE = 1024, 16384


def record(world_size):
    """How to make the machine, and its every input until the group is ready."""
    made, inputs = [], []

    class Recorder(Machine):
        def __init__(self, *args):
            super().__init__(*args)
            made.append(partial(Machine, *args))

        def note(self, name, *args):
            if self.state == "starting":
                inputs.append((name, *args))

        def placed(self, now, hosts):
            self.note("placed", now, hosts)
            super().placed(now, hosts)

        def tick(self, now):
            self.note("tick", now)
            super().tick(now)

        def receive(self, now, host, message):
            self.note("receive", now, host, b"".join(encode([message])))
            super().receive(now, host, message)

    Simulation(healthy(world_size), random.Random(0), Recorder).run()
    return made[0], inputs


def play(make, inputs):
    """The number of frames in and out."""
    machine, reader, frames = make(), Reader(), 0
    machine.start(0.0)
    for name, now, *args in inputs:
        if name == "receive":
            frames += 1
            for message in reader.read(io.BytesIO(args[1]).readinto)[0]:
                machine.receive(now, args[0], message)
        else:
            getattr(machine, name)(now, *args)
        while machine.commands:
            if isinstance(command := machine.commands.popleft(), Send):
                encode(command.message)
                frames += len(command.hosts)
    assert machine.state == "ready"
    return frames


def measure(world_size):
    make, inputs = record(world_size)
    gc.collect()
    gc.freeze()  # The recording is not the coordinator's to scan.
    try:
        seconds = []
        for _ in range(5):
            began = time.process_time()
            frames = play(make, inputs)
            seconds.append(time.process_time() - began)
        tracemalloc.start()
        play(make, inputs)
        return seconds, [frames], [tracemalloc.get_traced_memory()[1] / 2**20]
    finally:
        tracemalloc.stop()
        gc.unfreeze()


def run():
    figures = (("CPU time", "s"), ("messages", ""), ("peak memory", "MiB"))
    return [
        Row(f"Starting {size:,} ranks: {what}", unit, samples)
        for size in (SMALL, LARGE)
        for (what, unit), samples in zip(figures, measure(size), strict=True)
    ]
