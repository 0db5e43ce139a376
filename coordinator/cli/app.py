"""The `coordinator` command. Each subcommand imports what it needs when it runs."""

import io
import signal
import sys
from pathlib import Path
from typing import Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from ..job.exits import FAILED, INTERRUPTED, MISUSED
from ..model.errors import CoordinatorError, SpecError
from ..model.spec import GroupSpec
from ..model.version import VERSION
from ..system.limits import notes_for, require_descriptors
from .exiting import complain, flush_output, outlive_warnings, read_signals, require_writable
from .job.torchrun import translate

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="A TIME is seconds, a length such as 250ms or 1h30m, or inf. The exit status is 1 if "
    "the group failed or output was lost, 2 for wrong usage, and 128 + N after signal N.",
)

#: What a command needs for itself. With fewer it would fail at some arbitrary point.
_FEWEST_DESCRIPTORS = 18


def _option(metavar: str, help: str, *names: str, default: object = None) -> Any:
    return Option(default, *names, metavar=metavar, help=help)


def _flag(help: str, *names: str) -> Any:
    return Option(False, *names, help=help)


_RANKS = _option("N", "The number of ranks on all nodes together.", "-n", "--ranks")
_RAY = _option("ADDRESS", "Run on this Ray cluster: HOST:PORT, auto or local.", "--ray")
_INTERFACE = _option("NAME", "The network interface between hosts, such as eth0.")
_SHARE_GPUS = _flag("Allow more ranks than GPUs on a host, for development.", "--share-gpus")
_HOSTS = _option("ADDRESS", "Listen at HOST:PORT for nodes that run `coordinator join`.", "--hosts")
_NODES = _option("N", "With --hosts: the number of nodes, this one included.")
_JOB_ID = _option("ID", "The job's name, which all nodes must share.", default="none")
_PER_NODE = _option("N", "Ranks on this node: a number, gpu, cpu or auto.")
_TOKEN_FILE = _option(
    "FILE", "The nodes' secret. [default: $COORDINATOR_TOKEN, or ~/.coordinator/token]"
)
_TORCHRUN_HELP = """\b
torchrun's options, which may also come from its PET_* variables:
  --node-rank N  --master-addr HOST  --master-port N  --local-addr HOST
  --rdzv-backend static|c10d  --rdzv-endpoint HOST:PORT  --rdzv-id ID
  --rdzv-conf join_timeout=TIME,last_call_timeout=TIME,is_host=BOOL
  --log-dir DIR  --tee STREAMS  --redirects STREAMS  --local-ranks-filter N,N
  --log-line-prefix-template TEXT  --role NAME  --signals-to-handle NAMES
  --standalone  --no-python  --start-method spawn  --exit-barrier-timeout TIME
  --numa-binding node|socket|exclusive|core-complex  --virtual-local-rank
"""


class _LikeTorchrun(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        ours = {name: not option.is_flag for option in options for name in option.opts}
        words, ctx.obj = translate(args, ours)
        return super().parse_args(ctx, words)


def _version(asked: bool) -> None:
    if asked:
        print(f"coordinator {VERSION}")
        raise typer.Exit


_VERSION = Option(False, "--version", callback=_version, is_eager=True, help="Show the version.")


@app.callback()
def _root(version: bool = _VERSION) -> None:
    """Start a group of torch.distributed ranks, or say exactly why not."""
    require_descriptors(_FEWEST_DESCRIPTORS)


@app.command()
def check(
    ranks: int | None = _RANKS,
    tp: int = _option("N", "Tensor-parallel size.", default=1),
    pp: int = _option("N", "Pipeline-parallel size.", default=1),
    dp: int = _option("N", "Data-parallel size.", default=1),
    device: str = _option("KIND", "auto, cpu or cuda.", default="auto"),
    share_gpus: bool = _SHARE_GPUS,
    dtype: str | None = _option("NAME", "A dtype to try on the device."),
    custom_all_reduce: str = _option("MODE", "auto, always, require or off.", default="auto"),
    ray: str | None = _RAY,
    ranks_per_node: int | None = _option("N", "With --ray: the ranks on each node."),
    hosts: str | None = _HOSTS,
    nnodes: int | None = _NODES,
    job_id: str = _JOB_ID,
    token_file: Path | None = _TOKEN_FILE,
    interface: str | None = _INTERFACE,
    timeout: str | None = _option(
        "TIME", "The limit for each phase. [default: 2m, or 5s for an injected hang]"
    ),
    inject: list[str] | None = _option(
        "KIND:RANK:PHASE",
        "Make a rank fail, to see the report. "
        "KIND is raise, exit, kill, segfault, hang, stop or slow.",
    ),
    trace: Path | None = _option("FILE", "Write the start's timeline, for Perfetto."),
    as_json: bool = _flag("Print one JSON object at the end.", "--json"),
) -> None:
    """Start a group, prove its collectives, and close it."""
    from .check import check_group, choose_launcher, limits, read_faults

    faults = read_faults(inject or ())
    shape: dict[str, Any] = {"tensor_parallel": tp, "pipeline_parallel": pp, "data_parallel": dp}
    if ranks is not None or (tp, pp, dp) == (1, 1, 1):
        shape["world_size"] = max(2, nnodes or 0) if ranks is None else ranks
    choices: dict[str, Any] = {"device": device, "custom_all_reduce": custom_all_reduce}
    # With nothing asked for, this host is checked with whatever it has. A notice tells of sharing.
    choices["share_gpus"] = share_gpus or (device == "auto" and ray in (None, "local"))
    timeouts = limits(timeout, faults)
    spec = GroupSpec(**shape, **choices, dtype=dtype, interface=interface, timeouts=timeouts)
    if spec.world_size < (nnodes or 0):
        raise SpecError(f"{spec.world_size} ranks can't check {nnodes} nodes; give a larger -n")
    launcher = choose_launcher(ray, ranks_per_node, hosts, nnodes, job_id, token_file)
    raise typer.Exit(check_group(spec, launcher, faults, trace, as_json))


@app.command(
    cls=_LikeTorchrun, context_settings={"allow_interspersed_args": False}, epilog=_TORCHRUN_HELP
)
def run(
    ctx: typer.Context,
    script: str = Argument(help="A Python file; with -m a module; with --no-python a program."),
    args: list[str] | None = Argument(None, help="The script's own arguments."),
    ranks: int | None = _RANKS,
    nproc_per_node: str | None = _PER_NODE,
    nnodes: str | None = _option(
        "N|MIN:MAX",
        "The number of nodes. Without --ray, run this on each. [default: the Slurm step's, or 1]",
    ),
    token_file: Path | None = _TOKEN_FILE,
    module: bool = _flag("The script names a module.", "-m", "--module"),
    ray: str | None = _RAY,
    device: str | None = _option("KIND", "With cuda, a GPU is reserved and checked for each rank."),
    share_gpus: bool = _SHARE_GPUS,
    interface: str | None = _INTERFACE,
    env: list[str] | None = _option(
        "NAME[=VALUE]", "Set a variable for the ranks. A name alone takes its value from here."
    ),
    max_restarts: int = _option("N", "How often to run it again after a failure.", default=0),
    timeout: str = _option("TIME", "The limit on each run of the script.", default="inf"),
    deadlock: str | None = _option(
        "TIME",
        "How long ranks may wait for one that has finished; inf ends no deadlock. [default: 3s]",
    ),
    stall: str = _option(
        "TIME", "How long ranks may wait while no operation completes.", default="inf"
    ),
    report: Path | None = _option("FILE", "Save the JSON report of a failure or an interrupt."),
    no_record: bool = _flag("Keep no operation log, and so find no deadlock.", "--no-record"),
    all_reduce: str = _option(
        "MODE", "With always, CPU tensors are summed in shared memory.", default="off"
    ),
    grace: str = _option("TIME", "How long ranks have to save after a signal.", default="30s"),
    preload: list[str] | None = _option("MODULE", "Import this module once for all ranks."),
) -> None:
    """Run a script written for torchrun, under supervision."""
    from .job.run import RunOptions, read_and_run

    raise typer.Exit(read_and_run(RunOptions(**ctx.params), ctx.obj))


@app.command()
def join(
    address: str = Argument(help="HOST:PORT of the coordinating node."),
    token_file: Path | None = _TOKEN_FILE,
    job_id: str = _JOB_ID,
    node_rank: int | None = _option("N", "This node's number, from 1. [default: by host name]"),
    nproc_per_node: str | None = _PER_NODE,
    local_addr: str | None = _option("HOST", "Where the other nodes reach this one."),
    timeout: str = _option("TIME", "How long to wait for the coordinating node.", default="10m"),
) -> None:
    """Run ranks for a `Hosts` launcher on another node, and exit with its job's status."""
    from ..job.run import join_job
    from .job.display import CommandDisplay
    from .job.rendezvous import read_join
    from .job.sizes import count_per_node

    meeting = read_join(address, job_id, token_file, node_rank, local_addr, timeout)
    ranks = None if nproc_per_node is None else count_per_node(nproc_per_node)
    raise typer.Exit(join_job(meeting, ranks, CommandDisplay(), read_signals(None)))


@app.command()
def serve(
    config: Path = Argument(help="A TOML file."),
    only_check: bool = _flag("Validate it and start nothing.", "--check"),
    host: str | None = _option("ADDRESS", "Overrides http.host."),
    port: int | None = _option("N", "Overrides http.port."),
    token_file: Path | None = _option("FILE", "Overrides http.token_file."),
    ray: str | None = _RAY,
    hosts: str | None = _HOSTS,
    nnodes: int | None = _NODES,
    json_logs: bool = _flag("Log a JSON object a line.", "--json-logs"),
) -> None:
    """Keep a group running, and take calls to it over HTTP."""
    signal.signal(signal.SIGHUP, lambda *_: None)  # A reload, and the file is yet to be read.
    from ..service.config.settings import load

    if ray is not None and hosts is not None:
        raise SpecError("give --ray or --hosts, not both")
    kind = "ray" if ray is not None else None if hosts is None else "hosts"
    overrides: dict[str, dict[str, Any]] = {
        "http": {"host": host, "port": port, "token_file": token_file and token_file.absolute()},
        "launcher": {"kind": kind, "address": hosts if ray is None else ray, "nodes": nnodes},
        "log": {"format": "json" if json_logs else None},
    }
    settings = load(config, overrides)
    if only_check:
        print(settings.describe())
        return
    from .serve import serve_group

    raise typer.Exit(serve_group(settings))


@app.command(context_settings={"allow_interspersed_args": False})
def watch(
    command: list[str] = Argument(help="A launcher or a rank, with its arguments."),
    kill: bool = _flag("End the job at a proven deadlock, or at --stall.", "--kill"),
    stall: str | None = _option("TIME", "How long ranks may wait while no operation completes."),
    report: Path | None = _option("FILE", "Save the JSON report of a failure."),
) -> None:
    """Run a job under its own launcher, and say why it hangs or fails."""
    from ..watching.settings import stall_seconds
    from ..watching.wrapper import become

    if stall is not None:
        stall_seconds("--stall", stall)
    require_writable(report)
    raise typer.Exit(become(command, kill, stall, str(report.absolute()) if report else None))


@app.command()
def ps(as_json: bool = _flag("Print a JSON list.", "--json")) -> None:
    """List your groups on this host, and what each is doing."""
    from .live.ps import show_groups

    show_groups(as_json)


@app.command()
def inspect(
    pid: int | None = Argument(
        None, min=1, help="The pid of the command or of any rank. [default: the only group]"
    ),
    group: str | None = _option("ID", "One group, where a process has several."),
    as_json: bool = _flag("Print one JSON object, with all the evidence.", "--json"),
    whole: bool = _flag("Show every stack, even past one screen.", "--all"),
    watch: bool = _flag("Repeat every second, until the process ends.", "--watch"),
    trace: Path | None = _option("FILE", "Write every rank's recent operations, for Perfetto."),
) -> None:
    """Show what a running group is doing, and who waits for whom. It harms nothing."""
    from .live.inspect import InspectOptions, inspect_groups

    inspect_groups(InspectOptions(pid, group, as_json, whole, watch, trace))


def main() -> None:
    outlive_warnings()
    if isinstance(sys.stdout, io.TextIOWrapper):  # As on stderr: any text prints in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(flush_output(_run_command()))


def _run_command() -> int:
    try:
        app(prog_name="coordinator")
    except SystemExit as exit:
        return int(exit.code or 0)
    except CoordinatorError as error:
        complain(str(error))
        return MISUSED if isinstance(error, SpecError) else FAILED
    except OSError as error:  # This process's own: a full disk, or no descriptor left.
        complain("\n  hint: ".join([str(error), *notes_for(str(error))]))
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0
