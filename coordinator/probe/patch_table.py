"""Everything that we patch in torch: what, why, from which version, and what it must look like.

`patches.py` applies the rows, and patches nothing of torch's that has none. A backend that is
written in Python also gets the rows of `ProcessGroup` and `Work` on its own classes.
"""

from typing import NamedTuple


class Patch(NamedTuple):
    """A function of torch's that we wrap, or an operator for which we register a kernel."""

    #: The parameters that our code relies on, in order. `...` stands for any others.
    signature: str
    why: str
    #: The first torch that has it, if the oldest that we support does not.
    since: str | None = None
    #: Without it we would give wrong answers. Any other is left out where torch lacks it.
    required: bool = False
    #: We read its arguments by name, so another tool's wrapper must keep those names too.
    by_name: bool = False


def _methods(owner: str, names: str, patch: Patch) -> dict[str, Patch]:
    return {f"{owner}.{name}": patch for name in names.split()}


_DIST = "torch.distributed"
_C10D = f"{_DIST}.distributed_c10d"
_GROUP = f"{_DIST}.ProcessGroup"
_GRAPH = "torch.cuda.CUDAGraph"
#: The star stands for each class of that module which has the method. CPU builds may have none.
_BACKENDS = "torch._C._distributed_c10d.*"

_GIVES_A_HANDLE = Patch("self, ...", "ties the handle that it returns to the operation")
_WAITS_ON_A_STORE = Patch("self, ...", "records the wait and its keys")
_MEETS_OTHERS = Patch("self, ...", "records the wait for other processes")
_DDP_WAITS = Patch("...", "records the wait for what DDP's native code has issued")

#: By the path at which torch keeps the function.
FUNCTIONS = {
    f"{_C10D}._new_process_group_helper": Patch(
        "group_size, group_rank, global_ranks_in_group, backend, store, group_name, ..., timeout, "
        "..., group_desc, ...",
        "learns each group's members; under the watch, also makes the process a rank; in our "
        "ranks, also sets the group's interface and its fast path",
        required=True,
        by_name=True,
    ),
    f"{_C10D}.rendezvous": Patch(
        "url, rank, world_size, ...", "under the watch, makes the process a rank", required=True
    ),
    f"{_C10D}._check_valid_timeout": Patch(
        "timeout", "inside the command of --no-python, makes the process the rank", required=True
    ),
    f"{_C10D}._set_pg_timeout": Patch("timeout, group", "learns a group's new timeout"),
    f"{_C10D}._get_split_source": Patch("pg, ...", "keeps later groups from splitting our world"),
    f"{_DIST}.rendezvous._create_c10d_store": Patch(
        "hostname, port, ...", "has rank 0 host every store but the one that we run"
    ),
    **_methods(_GROUP, "allreduce send recv", _GIVES_A_HANDLE._replace(required=True)),
    **_methods(
        _GROUP,
        "allreduce_coalesced broadcast reduce gather scatter barrier allgather allgather_coalesced "
        "_allgather_base allgather_into_tensor_coalesced reduce_scatter _reduce_scatter_base "
        "reduce_scatter_tensor_coalesced alltoall alltoall_base recv_anysource",
        _GIVES_A_HANDLE,
    ),
    **_methods(
        _GROUP,
        "all_gather_single all_gather_single_coalesced reduce_scatter_single "
        "reduce_scatter_single_coalesced all_to_all_single",
        _GIVES_A_HANDLE._replace(since="2.13"),
    ),
    **_methods(_GROUP, "gather_single gather_into_tensor", _GIVES_A_HANDLE._replace(since="2.14")),
    **_methods(
        _GROUP,
        "_start_coalescing _end_coalescing",
        Patch("self, ...", "ties a batch's one handle to all of its operations"),
    ),
    f"{_GROUP}.set_timeout": Patch("self, timeout", "learns a group's new timeout"),
    f"{_GROUP}.split_group": _MEETS_OTHERS,
    **_methods(_GROUP, "shutdown abort", Patch("self", "ends the group's fast path")),
    f"{_DIST}.Work.wait": Patch("self, timeout, ...", "records the wait", required=True),
    f"{_DIST}.Work.get_future": Patch("self", "ties the future to the operation"),
    "torch._C.Future.wait": Patch("self", "records the wait for an operation's future"),
    **_methods(f"{_DIST}.Store", "wait get multi_get queue_pop", _WAITS_ON_A_STORE),
    f"{_DIST}.Store.barrier": _WAITS_ON_A_STORE._replace(since="2.12"),
    f"{_DIST}.TCPStore.__init__": _MEETS_OTHERS,
    f"{_DIST}.ProcessGroupGloo.__init__": _MEETS_OTHERS,
    **_methods(_DIST, "_broadcast_coalesced _verify_params_across_processes", _DDP_WAITS),
    **_methods(f"{_DIST}.Reducer", "_rebuild_buckets _delay_all_reduce", _DDP_WAITS),
    f"{_DIST}.Reducer.prepare_for_backward": Patch("...", "learns that the rank uses DDP"),
    **_methods(
        _GRAPH,
        "capture_begin capture_end replay",
        Patch("self, ...", "counts a graph's operations at each replay, and not at its capture"),
    ),
    **_methods(
        _BACKENDS,
        "_start_time_estimate _end_time_estimate",
        Patch("self", "leaves out the operations that NCCL only simulates"),
    ),
    "torch.library.Library.impl": Patch("self, ...", "notices a tool that replaces our kernels"),
}


def _operator(signature: str) -> Patch:
    why = "records the operation; in our ranks, may also reroute it or confirm that it has run"
    return Patch(signature, why, required=True)


#: By the operator's name. One of a newer torch that takes a process group gets a kernel too, which
#: only says that it is unknown.
OPERATORS = {
    "c10d::allreduce_": _operator("tensors, process_group, reduce_op, ..., async_op, timeout, ..."),
    "c10d::allreduce_coalesced_": _operator(
        "tensors, process_group, reduce_op, ..., async_op, timeout, ..."
    ),
    "c10d::broadcast_": _operator("tensors, process_group, root_rank, ..."),
    "c10d::reduce_": _operator("tensors, process_group, ..., root_rank, ..."),
    "c10d::allgather_": _operator("output_tensors, input_tensors, process_group, ..."),
    "c10d::_allgather_base_": _operator("output_tensor, input_tensor, process_group, ..."),
    "c10d::allgather_coalesced_": _operator("output_lists, input_list, process_group, ..."),
    "c10d::allgather_into_tensor_coalesced_": _operator("outputs, inputs, process_group, ..."),
    "c10d::reduce_scatter_": _operator("output_tensors, input_tensors, process_group, ..."),
    "c10d::_reduce_scatter_base_": _operator("output_tensor, input_tensor, process_group, ..."),
    "c10d::reduce_scatter_tensor_coalesced_": _operator("outputs, inputs, process_group, ..."),
    "c10d::gather_": _operator("output_tensors, input_tensors, process_group, root_rank, ..."),
    "c10d::gather_into_tensor_": _operator(
        "output_tensor, input_tensor, process_group, root_rank, ..."
    )._replace(since="2.14", required=False),
    "c10d::scatter_": _operator("output_tensors, input_tensors, process_group, root_rank, ..."),
    "c10d::alltoall_": _operator("output_tensors, input_tensors, process_group, ..."),
    "c10d::alltoall_base_": _operator(
        "output, input, process_group, output_split_sizes, input_split_sizes, ..."
    ),
    "c10d::barrier": _operator("tensor, process_group, ..."),
    "c10d::monitored_barrier_": _operator("tensor, process_group, ..., timeout, ..."),
    "c10d::send": _operator("tensors, process_group, dst, tag, ..."),
    "c10d::recv_": _operator("tensors, process_group, src, tag, ..."),
    "c10d::recv_any_source_": _operator("tensors, process_group, tag, ..."),
    "_c10d_functional::wait_tensor": Patch("tensor", "records the wait", required=True),
    "_c10d_functional::wait_tensors": Patch("tensors", "records the waits", since="2.15"),
}
