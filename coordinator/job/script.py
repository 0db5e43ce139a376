"""The script, module or command that `coordinator run` was given."""

import contextlib
import os
import pkgutil
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ..model.errors import SpecError
from ..model.text import nearest, printable
from ..rank.context import RankContext
from ..rank.script import numa
from ..rank.script.program import Program, main_in
from ..service.modules import find_module


@dataclass(frozen=True)
class Script:
    program: Program
    #: torchrun's name for the job, which a restart does not change.
    run_id: str
    #: Whether each rank starts a new interpreter for it, which has imported no torch.
    fresh: bool = False
    #: It is a command, which is run as it is and may start Python itself.
    is_command: bool = False
    numa_binding: str | None = None
    #: Each rank sees only its own GPU, and has LOCAL_RANK 0.
    virtual_local_rank: bool = False

    @classmethod
    def find_command(cls, name: str, args: Sequence[str], *, run_id: str | None) -> "Script":
        """Raises `SpecError` if it can't be run."""
        if (file := shutil.which(name)) is None:
            why = "there is no such program"
            if os.path.isfile(name):
                runs = os.access(name, os.X_OK)
                why = f"it is not on PATH; write ./{name}" if runs else "it is not executable"
            raise SpecError(printable(f"can't run {name!r}: {why}"))
        # A program may be run without being readable.
        with contextlib.suppress(PermissionError), open(file, "rb") as reading:
            if re.match(rb"\xef\xbb\xbf#!|#!.*\r$", reading.readline(4096)):
                raise SpecError(
                    f"can't run {name!r}: it has a byte-order mark or Windows line endings"
                )
        program = Program(name, tuple(args), file, os.getcwd())
        return cls(program, run_id or os.urandom(8).hex(), is_command=True)

    @classmethod
    def find(cls, name: str, args: Sequence[str], *, module: bool, run_id: str | None) -> "Script":
        """Raises `SpecError` if there is no such script."""
        program = Program.at(name, tuple(args), module=module)
        if program.file is None:
            if find_module(name, [program.folder]).submodule_search_locations is not None:
                find_module(f"{name}.__main__", [program.folder])
        elif not os.access(program.file, os.R_OK):
            folder, base = os.path.split(program.file)
            others = set(os.listdir(folder) if os.access(folder, os.R_OK | os.X_OK) else ())
            raise SpecError(f"can't read the script {name!r}{nearest(base, others - {base})}")
        elif pkgutil.get_importer(program.file) and main_in(program.file) is None:
            raise SpecError(f"{name!r} is a folder or an archive, and has no __main__.py")
        return cls(program, run_id or os.urandom(8).hex())

    @property
    def __name__(self) -> str:
        """What reports call this step."""
        return self.program.name

    def __call__(self, ctx: RankContext) -> None:
        if ctx.device.type == "cuda" and ctx.device.index != ctx.local_rank:
            # It shares a GPU, and scripts take this variable for their GPU's index.
            os.environ["LOCAL_RANK"] = str(ctx.device.index)
        os.environ["TORCHELASTIC_RUN_ID"] = self.run_id
        gpu = int(os.environ["LOCAL_RANK"])
        if self.numa_binding:
            numa.bind(ctx, self.numa_binding, gpu)
        if self.virtual_local_rank:
            _show_only(gpu)
        # torchrun's one macro.
        args = (each.replace("${local_rank}", str(ctx.local_rank)) for each in self.program.args)
        program = self.program._replace(args=tuple(args))
        if self.is_command:
            ctx._run_command(program.words)
        elif self.fresh:  # The rank stays watched; see `rank/script/exec_calls.py`.
            os.execv(sys.executable, [sys.executable, *program.options, *program.words])
        else:
            program.run()


def _show_only(gpu: int) -> None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [] if not visible else visible.split(",")
    if visible is not None and gpu >= len(names):
        raise ValueError(f"--virtual-local-rank: CUDA_VISIBLE_DEVICES={visible} has no GPU {gpu}")
    os.environ.update(
        LOCAL_RANK="0", CUDA_VISIBLE_DEVICES=names[gpu].strip() if names else str(gpu)
    )
