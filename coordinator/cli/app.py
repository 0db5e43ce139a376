"""The `coordinator` command. Each subcommand imports what it needs when it runs."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from ..model.errors import CoordinatorError, SpecError
from ..model.version import VERSION
from ..system.limits import notes_for, require_descriptors
from .exiting import FAILED, INTERRUPTED, MISUSED, complain, flush_output
from .torchrun import read_environment, translate

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 success, 1 the group failed, 2 wrong usage, 130 interrupted.",
)

#: What a command needs for itself. With fewer it would fail at some arbitrary point.
_FEWEST_DESCRIPTORS = 18

Ranks = Annotated[int | None, Option("-n", "--ranks", metavar="N", help="Ranks in all.")]
RayAddress = Annotated[
    str | None,
    Option("--ray", metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT, auto or local."),
]
Interface = Annotated[
    str | None, Option(metavar="NAME", help="The network interface between hosts, such as eth0.")
]


ShareGpus = Annotated[
    bool, Option("--share-gpus", help="Allow more ranks than GPUs on a host, for development.")
]


def _seconds(help: str) -> Any:
    return Option(metavar="TIME", help=help)


class _LikeTorchrun(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        ours = {name: not option.is_flag for option in options for name in option.opts}
        return super().parse_args(ctx, translate(args, ours))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"coordinator {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Start a group of torch.distributed ranks, or say exactly why not."""
    require_descriptors(_FEWEST_DESCRIPTORS)


@app.command()
def check(
    ranks: Ranks = None,
    tp: Annotated[int, Option(metavar="N", help="Tensor-parallel size.")] = 1,
    pp: Annotated[int, Option(metavar="N", help="Pipeline-parallel size.")] = 1,
    dp: Annotated[int, Option(metavar="N", help="Data-parallel size.")] = 1,
    device: Annotated[str, Option(metavar="KIND", help="auto, cpu or cuda.")] = "auto",
    share_gpus: ShareGpus = False,
    dtype: Annotated[str | None, Option(metavar="NAME", help="A dtype to try on it.")] = None,
    custom_all_reduce: Annotated[
        str, Option(metavar="MODE", help="auto, require or off.")
    ] = "auto",
    ray: RayAddress = None,
    ranks_per_node: Annotated[int | None, Option(metavar="N", help="With --ray.")] = None,
    interface: Interface = None,
    timeout: Annotated[
        str | None, _seconds("For each phase. [default: 2m, or 5s for an injected hang]")
    ] = None,
    inject: Annotated[
        list[str] | None,
        Option(
            metavar="KIND:RANK:PHASE",
            help="Make a rank fail, to see the report. "
            "KIND is raise, exit, kill, segfault, hang, stop or slow.",
        ),
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write the start's timeline, for Perfetto.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object at the end.")] = False,
) -> None:
    """Start a group, prove its collectives, and close it."""
    from ..model.spec import GroupSpec
    from .check import check_group, limits, read_faults
    from .launchers import choose_launcher

    faults = read_faults(inject or ())
    shape: dict[str, Any] = {"tensor_parallel": tp, "pipeline_parallel": pp, "data_parallel": dp}
    if ranks is not None or (tp, pp, dp) == (1, 1, 1):
        shape["world_size"] = 2 if ranks is None else ranks
    choices: dict[str, Any] = {"device": device, "custom_all_reduce": custom_all_reduce}
    # With nothing asked for, this host is checked with whatever it has. A notice tells of sharing.
    choices["share_gpus"] = share_gpus or (device == "auto" and ray in (None, "local"))
    spec = GroupSpec(
        **shape, **choices, dtype=dtype, interface=interface, timeouts=limits(timeout, faults)
    )
    launcher = choose_launcher(ray, ranks_per_node)
    raise typer.Exit(check_group(spec, launcher, faults, trace=trace, as_json=as_json))


@app.command(cls=_LikeTorchrun, context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, Argument(help="A Python file, or with -m a module.")],
    args: Annotated[list[str] | None, Argument(help="Passed to it.")] = None,
    ranks: Ranks = None,
    per_node: Annotated[
        str | None,
        Option(
            "--nproc-per-node", metavar="N", help="Ranks on each host: a number, gpu, cpu or auto."
        ),
    ] = None,
    nnodes: Annotated[str | None, Option(metavar="N", help="Hosts; above 1 needs --ray.")] = None,
    module: Annotated[bool, Option("-m", "--module", help="The script names a module.")] = False,
    ray: RayAddress = None,
    device: Annotated[
        str | None,
        Option(metavar="KIND", help="cuda reserves and checks a GPU per rank; cpu does not."),
    ] = None,
    share_gpus: ShareGpus = False,
    interface: Interface = None,
    env: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=VALUE]", help="A variable for the ranks; alone, with its value here."
        ),
    ] = None,
    max_restarts: Annotated[int, Option(metavar="N", help="Runs after a failure.")] = 0,
    timeout: Annotated[str, _seconds("For each run of the script.")] = "inf",
    deadlock: Annotated[str | None, _seconds("Before a deadlock is called; inf: never.")] = None,
    grace: Annotated[str, _seconds("Between SIGTERM and SIGKILL, when ending ranks.")] = "30s",
    preload: Annotated[
        list[str] | None, Option(metavar="MODULE", help="Import it once for all ranks.")
    ] = None,
    rdzv_id: Annotated[str | None, Option(hidden=True)] = None,
    node_rank: Annotated[int, Option(hidden=True)] = 0,
) -> None:
    """Run a script written for torchrun, under supervision. It takes torchrun's options too."""
    from .launchers import choose_launcher
    from .run import count_ranks, limits, read_variables, run_script
    from .script import Script

    if node_rank:
        raise SpecError("--node-rank must be 0: one command starts the ranks of all hosts")
    per_node = read_environment(per_node, ranks_given=ranks is not None, nodes_given=bool(nnodes))
    found = Script.find(script, args or (), module=module, run_id=rdzv_id)
    world_size, ranks_per_node = count_ranks(ranks, per_node, nnodes, on_ray=ray is not None)
    status = run_script(
        found,
        choose_launcher(ray, ranks_per_node, preload or ()),
        max_restarts=max_restarts,
        world_size=world_size,
        # As under torchrun, it is the script that picks a device; but Ray must reserve it.
        device=device or ("auto" if ray or share_gpus else "cpu"),
        share_gpus=share_gpus,
        env=read_variables(env or ()),
        interface=interface,
        timeouts=limits(timeout, deadlock, grace),
    )
    raise typer.Exit(status)


@app.command()
def serve(
    config: Annotated[Path, Argument(help="A TOML file.")],
    only_check: Annotated[bool, Option("--check", help="Validate it and start nothing.")] = False,
    host: Annotated[str | None, Option(metavar="ADDRESS", help="In place of http.host.")] = None,
    port: Annotated[int | None, Option(metavar="N", help="In place of http.port.")] = None,
    token_file: Annotated[
        Path | None, Option(metavar="FILE", help="In place of http.token_file.")
    ] = None,
    ray: RayAddress = None,
    json_logs: Annotated[bool, Option("--json-logs", help="Log a JSON object a line.")] = False,
) -> None:
    """Keep a group running, and take calls to it over HTTP."""
    from ..service.config.settings import load

    overrides: dict[str, dict[str, Any]] = {
        "http": {"host": host, "port": port, "token_file": token_file and token_file.absolute()},
        "launcher": {"kind": None if ray is None else "ray", "address": ray},
        "log": {"format": "json" if json_logs else None},
    }
    settings = load(config, overrides)
    if only_check:
        print(settings.describe())
        return
    from .serve import serve_group

    raise typer.Exit(serve_group(settings))


def main() -> None:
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
