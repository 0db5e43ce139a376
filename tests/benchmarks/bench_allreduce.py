"""The custom all-reduce beside gloo, on the same ranks, in alternating rounds."""

import functools

from tests.allreduce.teams import Teams
from tests.benchmarks.measure import Row, sample

KIB, MIB = 1 << 10, 1 << 20
ROUNDS = 7
#: Each rank's host, and for each size the least speed-up that meets the target.
CASES = [
    ((0, 0), {4 * KIB: 50, MIB: 6, 8 * MIB: 3.5}),
    ((0, 0, 0, 0), {4 * KIB: 1, MIB: 1, 8 * MIB: 1}),
    ((0, 0, 1, 1), {4 * KIB: 1, MIB: 1, 8 * MIB: None}),
]


def _measure(size, team):
    import torch
    import torch.distributed as dist

    from coordinator.allreduce.negotiation import negotiate

    reducer = negotiate(team, "require").reducer
    tensor, staged = torch.zeros(size // 4), torch.zeros(size // 4)
    many = 10 if len(set(team.hosts)) > 1 else min(1000, 100 * MIB // size)
    actions = {
        "ours": (lambda: reducer.reduce(tensor), many),
        "gloo": (lambda: dist.all_reduce(tensor), 10),
        "floor": (lambda: tensor.add_(staged.copy_(tensor)), many),
    }
    samples = {name: [] for name in actions}
    for _ in range(ROUNDS):
        for name, (action, repeat) in actions.items():
            action()  # Also lines the ranks up.
            if name != "floor" or team.rank == 0:
                samples[name] += sample(action, rounds=1, repeat=repeat, scale=1e6)
    reducer.close()
    return samples


def run():
    rows = []
    for hosts, targets in CASES:
        where = f"{len(hosts)} ranks" + (" as 2 hosts over loopback" if max(hosts) else "")
        with Teams(len(hosts)) as teams:
            for size, target in targets.items():
                found = teams.run(functools.partial(_measure, size), hosts=hosts)[0]
                amount = f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"
                row = Row(f"all-reduce, {where}, {amount}", "µs", found["ours"], target=target)
                row.peer_name, row.peer = "gloo", found["gloo"]
                row.floor_name, row.floor = "copy and add", found["floor"]
                rows.append(row)
    return rows
