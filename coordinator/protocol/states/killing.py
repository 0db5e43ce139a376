"""The last state: every host kills and reaps. Nothing heard now is evidence."""

from .. import messages as m
from ..commands import Finish, Send
from .base import MachineState


class KillingState(MachineState):
    def enter(self, now: float, *, clean: bool) -> None:
        grace = 0.0 if clean else self.group.grace
        self._deadline = now + grace + m.REAP_LIMIT + 2
        self._swept: set[int] = set()
        self._survivors: list[int] = []
        self.group.current = self
        self._kill(m.Kill(grace, clean, self.group.stop_signal))

    @property
    def wake_at(self) -> float:
        return self._deadline

    def skip_grace(self, now: float) -> None:
        self._kill(m.Kill(0.0, clean=False))

    def receive(self, now: float, host: int, message: m.FromHost) -> None:
        if isinstance(message, m.Swept):
            self._swept.add(host)
            self._survivors += message.survivors
            self.lost(now, host, "it has swept up")

    def lost(self, now: float, host: int, why: str) -> None:
        del self.group.members.heard[host]
        if not self.group.members.heard:
            self._finish()

    def tick(self, now: float) -> None:
        if now >= self._deadline:
            self._finish()

    def _kill(self, kill: m.Kill) -> None:
        self.group.out(Send(self.group.members.hosts_of(), kill))
        if not self.group.members.heard:
            self._finish()

    def _finish(self) -> None:
        group = self.group
        group.current, group.finished = MachineState(group), True
        group.state = "failed" if group.state == "failed" else "closed"
        broken = (host for host in range(len(group.members.host_names)) if host not in self._swept)
        group.out(Finish(tuple(self._survivors), tuple(broken)))
