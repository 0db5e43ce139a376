"""The script or module that `coordinator run` was given."""

import os
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ..model.errors import SpecError
from ..model.text import nearest
from ..rank.context import RankContext
from ..rank.script.program import Program, main_in
from ..service.modules import find_module


@dataclass(frozen=True)
class Script:
    program: Program
    #: torchrun's name for the job, which a restart does not change.
    run_id: str
    #: Whether each rank starts a new interpreter for it, which has imported no torch.
    fresh: bool = False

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
        if self.fresh:  # The rank stays watched; see `rank/script/exec_calls.py`.
            os.execv(sys.executable, [sys.executable, *self.program.options, *self.program.words])
        self.program.run()
