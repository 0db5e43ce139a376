import random

from coordinator.protocol.held_calls import HeldCalls
from coordinator.protocol.messages import Action, Done, Step
from coordinator.protocol.step_tracker import PendingStep, StepTracker

EVERYONE = range(4)


def play(rng):
    steps, sent, made = StepTracker(4), [], []

    def dispatch(now, step, limit):
        sent.append(step)
        steps.add(PendingStep(step, step.ranks or EVERYONE, limit, now), now)

    def ranks_of(some):
        return [rank for step in some for rank in step.ranks or EVERYONE]

    held = HeldCalls(steps, EVERYONE, dispatch, sent.append)
    while len(made) < 30 or steps.pending:
        if len(made) < 30 and (not steps.pending or rng.random() < 0.4):
            ranks = tuple(rng.sample(EVERYONE, rng.randint(0, 3))) or None
            made.append(Step(len(made), Action.CALL, "call", None, ranks))
            held.add(made[-1], 1)
        else:
            step = rng.choice(list(steps.pending.values()))
            if not steps.done(Done(rng.choice(sorted(step.waiting)), step.id), 0).waiting:
                steps.retire(step, 0)
        held.release(0)
        taken = ranks_of(steps.pending.values())
        assert len(taken) == len(set(taken)), "a rank has two calls"
        for step, _ in held.queue:
            assert set(ranks_of([step])) & set(taken), "a call waits for nothing"
            taken += ranks_of([step])
    return made, sent


def test_each_rank_gets_its_calls_in_order_one_at_a_time_and_none_waits_in_vain():
    for seed in range(100):
        made, sent = play(random.Random(seed))
        for rank in EVERYONE:
            mine = [[s.id for s in some if rank in (s.ranks or EVERYONE)] for some in (made, sent)]
            assert mine[0] == mine[1]
