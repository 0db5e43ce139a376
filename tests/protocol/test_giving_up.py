"""When a supervisor gives up on a worker whose retried calls fail their groups."""

import itertools
from collections import deque

import pytest

from coordinator.protocol.restarts import RestartPolicy
from coordinator.protocol.supervision import commands as c
from coordinator.protocol.supervision.machine import SupervisorMachine

RESET_AFTER = 600


class Service:
    """The real machine over groups that start at once, die of bad calls and answer the others."""

    def __init__(self, max_restarts=3, retries=20):
        self.machine = SupervisorMachine(
            RestartPolicy(max_restarts, 0, 0, RESET_AFTER), 0, False, 1
        )
        self.now, self.retries, self.kinds, self.answers = 0.0, retries, [], 0
        self.on_failure = lambda: None
        self._sent = deque()
        self.machine.tick(self.now)
        self._run()

    def submit(self, kind):
        self.kinds.append(kind)
        self.machine.submit(self.now, len(self.kinds) - 1, self.retries, 60)

    def send(self, *kinds):
        """All at once. Returns whether it still serves afterwards."""
        for kind in kinds:
            self.submit(kind)
        self._run()
        return not self.machine.gave_up

    def send_in_turn(self, *kinds):
        return all(self.send(kind) for kind in kinds)

    def _run(self):
        machine = self.machine
        for _ in range(10_000):
            if machine.commands:
                match command := machine.commands.popleft():
                    case c.LaunchGroup():
                        machine.ready(self.now, command.group)
                    case c.SendCall():
                        self._sent.append(command)
            elif self._sent:
                self._begin(*self._sent.popleft())
            else:
                return
        pytest.fail("it restarts for ever")

    def _begin(self, call, group):
        self.now += 1
        if self.kinds[call] == "bad":
            self._sent.clear()
            self.machine.failed(self.now, group, [call])
            self.on_failure()
            self.machine.ended(self.now, group)
        else:
            self.machine.answered(self.now, call, by_worker=self.kinds[call] == "good")
            self.answers += 1


@pytest.mark.parametrize(("limit", "retries"), list(itertools.product([1, 3], [0, 1, 20])))
def test_it_gives_up_on_the_first_bad_call_beyond_max_restarts(limit, retries):
    service = Service(limit, retries)
    assert service.send_in_turn(*["bad"] * limit)
    assert not service.send("bad")


def test_it_gives_up_although_new_calls_never_stop_coming():
    service = Service()
    service.on_failure = lambda: service.submit("bad")
    assert not service.send("bad")


def test_an_answer_ends_the_row_unless_the_question_was_our_own():
    assert Service().send_in_turn(*["bad", "bad", "bad", "good"] * 10)
    assert not Service().send_in_turn(*["bad", "own question"] * 4)


@pytest.mark.parametrize("retries", [1, 20])
def test_calls_that_wait_behind_a_burst_of_bad_ones_are_served(retries):
    service = Service(1, retries)
    assert service.send(*["bad"] * 8, "good", "good")
    assert service.answers == 2
    assert not service.send(*["bad"] * 8)


@pytest.mark.parametrize(("pause", "serves"), [(RESET_AFTER, True), (RESET_AFTER - 2, False)])
def test_a_group_that_stays_ready_ends_the_row(pause, serves):
    service = Service(1)
    assert service.send("bad")
    service.now += pause
    assert service.send("bad") == serves


def test_a_new_worker_starts_with_a_clean_record():
    service = Service(1)
    assert service.send("bad")
    service.machine.replace(service.now, 1)
    assert service.send()
    assert service.send("bad")
