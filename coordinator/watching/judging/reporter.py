"""Tells the user of a failure once, and asks the hosts to end the job."""

import json
from collections.abc import Collection

from ...diagnosis.evidence import Verdict
from ...diagnosis.hangs.deadlock import LATER_CALL
from ...model.text import printable
from ...wire.failure import group_error
from ..messages import EndJob
from .hosts import JobHosts, OwnHost

#: Hints are written for groups that we start. These parts differ under another launcher.
_REWORDED = {
    LATER_CALL: "",
    "Set GroupSpec.interface to one that every host can reach, and check": "Check",
    "that GroupSpec.interface leads there": "GLOO_SOCKET_IFNAME",
    ' and custom_all_reduce="off"': "",
    "Use ctx.device, not a fixed device index": "Choose the device by LOCAL_RANK",
    "Timeouts.collective is torch's limit, unless your code gives its own": (
        "The limit is the timeout of init_process_group, or of the wait itself"
    ),
    "that the host and its agent are running": "that the host is running",
}
_ENDING = "the watch was told to kill, so it ends the job"
_MOST_TOPICS = 64


def _reworded(hint: str) -> str:
    for ours, theirs in _REWORDED.items():
        hint = hint.replace(ours, theirs)
    return hint


class JobReporter:
    def __init__(self, own: OwnHost, hosts: JobHosts, *, kills: bool) -> None:
        self._own, self._hosts, self._kills = own, hosts, kills
        #: A failure has been reported, so what follows from it is not.
        self.is_reported = own.job.is_reported
        #: That failure has left the ranks alive, so the job may yet be seen to go on.
        self.has_reported_a_living_job = False
        #: What `ps` says of the job, beside its state.
        self.note = ""
        self._has_asked_to_end = self._has_announced_the_end = False
        self._topics = {remark.topic for remark in own.remarks}

    def say(self, *lines: str) -> None:
        self._own.say("\n  ".join(map(printable, lines)))

    def say_once(self, topic: str, line: str) -> None:
        if topic not in self._topics and len(self._topics) < _MOST_TOPICS:
            self._topics.add(topic)
            self.say(line)

    def report(self, verdict: Verdict, *, is_fatal: bool = False) -> None:
        """A verdict `is_fatal` if the job lives, but must not go on. `end_job` then follows."""
        if self.is_reported:
            return
        self.is_reported, self.note = True, verdict.summary
        self.has_reported_a_living_job = is_fatal
        verdict = verdict._replace(hints=tuple(map(_reworded, verdict.hints)))
        error = group_error(verdict, self._own.job.group)
        self._hosts.save((json.dumps(error.to_dict(), indent=1) + "\n").encode())
        self._has_announced_the_end = is_fatal and self._kills
        self._own.say(f"{error}\n  {_ENDING}" if self._has_announced_the_end else str(error))

    def end_job(self, stuck: Collection[int]) -> None:
        """Each host does so only if its own user has asked for `kill`."""
        if not self._has_asked_to_end:
            self._has_asked_to_end = True
            if self._kills and not self._has_announced_the_end:
                self.say(f"the other ranks can't go on; {_ENDING}")
            self._hosts.tell_all(EndJob(tuple(stuck)))

    def job_has_gone_on(self) -> None:
        """Its next failure is news again, unless it is only using its grace."""
        if not (self._has_asked_to_end and self._kills):
            self.start_over()

    def start_over(self) -> None:
        self.is_reported = self.has_reported_a_living_job = self._has_asked_to_end = False
        self.note = ""
