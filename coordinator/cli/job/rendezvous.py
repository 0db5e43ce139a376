"""Where and how the nodes of a job meet, from torchrun's options or those of `join`."""

from pathlib import Path

from ...launchers.hosts.launcher import DEFAULT_JOB_ID
from ...launchers.hosts.rendezvous import Candidacy, Rendezvous
from ...launchers.hosts.roster import NodeCount
from ...launchers.hosts.slurm import SlurmStep
from ...model.durations import option_seconds
from ...model.errors import SpecError
from ...model.spec import check_count
from ...system.addresses import STATIC_PORT, Address, parse_address
from ..exiting import complain
from .sizes import read_count
from .torchrun import TorchrunOptions

_C10D_PORT = 29400
_JOIN_TIMEOUT, _LAST_CALL = "600", "15"
_YES, _NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")


def read_rendezvous(
    options: TorchrunOptions,
    sizes: tuple[int, int],
    job_id: str | None,
    token_file: Path | None,
    step: SlurmStep | None = None,
) -> Rendezvous:
    """With a `step`, the nodes are its tasks, and meet at the first."""
    if options.take("--standalone") is not None:
        raise SpecError("--standalone is for one node, and --nnodes asks for more")
    backend = (options.take("--rdzv-backend") or "static").strip()
    if backend not in ("static", "c10d"):
        raise SpecError(f"--rdzv-backend must be static or c10d, not {backend!r}")
    conf, endpoint = _read_conf(options), options.take("--rdzv-endpoint")
    candidacy: Candidacy
    if step:
        options.take("--node-rank")  # Slurm's numbers hold. Any task beyond them is a spare.
        node_rank = step.place if step.place < sizes[1] else None
        address = Address(step.nodes[0], read_master_port(options) or step.port)
        candidacy, job_id = "never" if step.place else "always", job_id or step.job
    elif backend == "static":
        if (given := options.take("--node-rank")) is None and sizes[0] != sizes[1]:
            # Each node would be node 0, and might go on to run the job alone.
            raise SpecError("a range in --nnodes needs --rdzv-backend c10d, or a --node-rank")
        if given is None:
            complain("no --node-rank was given, so this is node 0; only one node may be")
        node_rank = read_count("--node-rank", given or "0", 0, sizes[1] - 1)
        address = parse_address("--rdzv-endpoint", endpoint) if endpoint else _master(options)
        candidacy = "never" if node_rank else "always"
    else:
        node_rank, candidacy = None, _read_is_host(conf.pop("is_host", None))
        address = parse_address("--rdzv-endpoint", endpoint or "localhost", _C10D_PORT)
    if not address.port:
        raise SpecError("the other nodes can't know which port 0 will be; give a number")
    key = "join_timeout" if "join_timeout" in conf else "timeout"
    limit = option_seconds(f"--rdzv-conf {key}", conf.pop(key, _JOIN_TIMEOUT))
    last_call = conf.pop("last_call_timeout", _LAST_CALL)
    count = NodeCount(*sizes, option_seconds("--rdzv-conf last_call_timeout", last_call))
    options.values |= {f"--rdzv-conf {key}": value for key, value in conf.items()}
    own_address = _read_own_address(options.take("--local-addr"))
    linger = options.take("--exit-barrier-timeout")
    return Rendezvous(
        address,
        job_id or DEFAULT_JOB_ID,
        token_file,
        limit,
        node_rank,
        own_address,
        candidacy,
        count,
        step,
        None if linger is None else option_seconds("--exit-barrier-timeout", linger),
    )


def read_join(
    address: str, job_id: str, token_file: Path | None, rank: int | None, own: str | None, wait: str
) -> Rendezvous:
    """The rendezvous of `coordinator join`, whose node never coordinates."""
    if rank is not None:
        check_count("--node-rank, where 0 is the coordinating node,", rank)
    where, limit = parse_address("ADDRESS", address), option_seconds("--timeout", wait)
    return Rendezvous(where, job_id, token_file, limit, rank, _read_own_address(own))


def _read_own_address(text: str | None) -> str | None:
    return parse_address("--local-addr", text).host if text else None


def read_master_port(options: TorchrunOptions) -> int | None:
    text = options.take("--master-port")
    return None if text is None else read_count("--master-port", text, 0, 65535)


def check_alone(options: TorchrunOptions, *, on_ray: bool, nodes_typed: bool) -> None:
    """For a command that starts every rank. A scheduler may have started it on each node."""
    if nodes_typed and "--node-rank" in options.variables:
        return
    if read_count("--node-rank", options.take("--node-rank") or "0", 0):
        why = "with --ray, one command starts all ranks" if on_ray else "--nnodes is 1"
        raise SpecError(f"--node-rank must be 0, since {why}")


def _master(options: TorchrunOptions) -> Address:
    port, host = read_master_port(options), options.take("--master-addr") or "127.0.0.1"
    return parse_address("--master-addr", host, STATIC_PORT if port is None else port)


def _read_conf(options: TorchrunOptions) -> dict[str, str]:
    text = options.take("--rdzv-conf") or ""
    entries = [entry.partition("=") for entry in text.split(",") if entry.strip()]
    if not all(key.strip() and value.strip() for key, _, value in entries):
        raise SpecError(f"--rdzv-conf must be KEY=VALUE,KEY=VALUE, not {text!r}")
    return {key.strip(): value.strip() for key, _, value in entries}


def _read_is_host(text: str | None) -> Candidacy:
    if text is None:
        return "if_named"
    if text.lower() not in (*_YES, *_NO):
        raise SpecError(f"--rdzv-conf is_host must be true or false, not {text!r}")
    return "if_free" if text.lower() in _YES else "never"
