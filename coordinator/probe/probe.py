"""The probe: keeps a rank's operation log, and answers an observer's questions about its stacks.

It can be made before torch is imported. Only `record` needs torch.
"""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from ..diagnosis.evidence import WHOLE_JOB, RankView
from ..diagnosis.questions import Depth, Hello, Inspect, Viewed
from ..oplog.writer import LogWriter
from .side_thread import SideThread
from .torch_private import current_stream
from .view.viewer import Viewer

if TYPE_CHECKING:
    from .record.recorder import Recorder

#: Takes a message for the user, and a topic that is equal on all ranks which meet the same fact.
Report = Callable[[str, str], None]

#: What follows for the user when a rank's operations are not all recorded.
NO_VERDICTS = (
    "so a hang may show only as a timeout that names no culprit, and an error in a call ends the "
    "group even with recover="
)


class Probe:
    """Is made on the rank's main thread. Closing `undo` takes it out of the process again."""

    #: The probes that this process has now.
    in_use: ClassVar[set["Probe"]] = set()

    def __init__(
        self, rank: int, world_size: int, report: Report, undo: contextlib.ExitStack
    ) -> None:
        self.rank, self.world_size = rank, world_size
        self._report, self._undo = report, undo
        self.log = LogWriter(self.tell_of_loss, current_stream)
        undo.callback(self.log.close)
        self.in_use.add(self)
        undo.callback(self.in_use.discard, self)
        #: The native id of the thread that does the rank's work.
        self._thread = threading.get_native_id()
        #: None until it records.
        self.recorder: Recorder | None = None

    def record(
        self,
        is_shared_store: Callable[[object], bool] = lambda store: False,
        is_own_client: Callable[[object], bool] = lambda store: False,
    ) -> None:
        """Puts the log's hooks into torch. If one does not fit, it reports that and puts in none.

        `is_shared_store` knows the store at which the job's ranks, and only they, make their
        groups. `is_own_client` knows a client of it whose keys no other process is meant to set.
        """
        import torch

        from .record.recorder import Recorder

        try:
            with contextlib.ExitStack() as undo:
                recorder = Recorder(self.log, self.rank, self.world_size, is_shared_store)
                recorder.install(is_own_client, self.tell, undo)
                self._undo.enter_context(undo.pop_all())
        except Exception as error:
            self.log.stop()
            reason = f"{type(error).__name__}: {error}"
            fact = f"operations can't be recorded on torch {torch.__version__} ({reason})"
            self.tell(fact, NO_VERDICTS)
        else:
            self.recorder = recorder
            self.log.start()

    def serve(
        self,
        side: SideThread,
        dump_fd: int | None,
        view: Callable[[Depth], RankView] | None = None,
        otherwise: Callable[[Any], object] = lambda message: None,
    ) -> None:
        """Starts answering the observer at the other end of `side`.

        Whoever knows more of the rank's work than its threads show may give a `view` of their own.
        `otherwise` answers any message that is not for the probe.
        """
        look = view or partial(Viewer(self.log).view, WHOLE_JOB)

        def answer(message: Any) -> object:
            if isinstance(message, Inspect):
                return Viewed(message.id, look(message.depth))
            return otherwise(message)

        self._side, self.hello = side, Hello(dump_fd, self._thread, self.log.fd)
        side.start(self.hello, answer)

    def follow(self, thread: int) -> None:
        """Takes the thread with this `ident` for the one that does the rank's work from now on."""
        if thread != self.log.main_thread:
            native = {each.ident: each.native_id for each in threading.enumerate()}.get(thread)
            self._thread = native or self._thread
            self.log.follow(thread)
            self._side.send(self.hello._replace(thread=self._thread))

    def tell(self, fact: str, consequence: str) -> None:
        """Reports a fact, which the user hears of once, from the first rank that meets it."""
        self._report(f"{fact}, {consequence} (first seen on rank {self.rank})", fact)

    def tell_of_loss(self, reason: str) -> None:
        """Reports why the log no longer has all of the rank's operations."""
        self.tell(f"a rank's operations are no longer all recorded, because {reason}", NO_VERDICTS)
