"""PyTorch's `ProcessGroup`, on a `ferrule.Group`.

C++ finds these methods by name, and Python calls them directly. They are all defined here, since
the base class would hand them to a compiled back end.
"""

import types
from collections import deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame

import ferrule
from ferrule.torch import _monitoring, _sparse
from ferrule.torch._arguments import (
    NoValues,
    list_of,
    memory_of,
    only,
    options_of,
    reduction_of,
    rows_of,
)
from ferrule.torch._errors import translated
from ferrule.torch._work import Receive, Transfer, Work

NAME = "ferrule"
_ZERO = timedelta()

# The name of a group's method, its `data`, its `out`, and its other arguments.
Call = tuple[str, Any, Any, dict[str, Any]]


class _Abilities:
    """Stands for the compiled back end, which PyTorch asks what it can do."""

    def __getattr__(self, name: str) -> bool:
        if name.startswith("supports_"):
            return False
        raise AttributeError(f"ferrule's back end has no {name}")

    def name(self) -> str:
        return NAME


class ProcessGroup(dist.ProcessGroup):
    def __init__(
        self, group: ferrule.Group, store: dist.Store, timeout: timedelta, settings: dict[str, Any]
    ) -> None:
        super().__init__(group.rank, group.size)
        self.group, self.settings, self.timeout = group, settings, timeout.total_seconds()
        self._store, self._name, self._description, self._calls = store, "", "", 0
        self.survivors = group  # a later group, if a shrink has failed halfway
        self._kept: deque[Work] = deque(maxlen=256)

    # Collectives

    def barrier(self, opts: Any = None, **short: Any) -> Work:
        if type(opts) is not c10d.BarrierOptions:
            opts = options_of(c10d.BarrierOptions, "timeout", opts, **short)
        return self._run(opts, [], ("barrier", None, None, {}))

    def monitored_barrier(
        self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        limit = self.timeout if seconds is None else seconds
        _monitoring.barrier(self.group, limit, limit + self.timeout, wait_all_ranks)

    def broadcast(self, tensors: Any, opts: Any = None, *more: Any, **short: Any) -> Work:
        if type(opts) is not c10d.BroadcastOptions:
            opts = options_of(c10d.BroadcastOptions, "root timeout", opts, *more, **short)
        tensor = only(tensors)
        return self._run(opts, [tensor], ("broadcast", tensor, None, {"root": opts.rootRank}))

    def allreduce(self, tensors: Any, opts: Any = None, *more: Any, **short: Any) -> Work:
        if type(opts) is not c10d.AllreduceOptions:
            opts = options_of(c10d.AllreduceOptions, "op timeout", opts, *more, **short)
        tensor = only(tensors)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, opts)
        work = self._run(opts, [tensor], _in_place("allreduce", tensor, opts))
        if tensor.numel() == 1 and opts.asyncOp:
            # DDP's `join` hands such a work to C++ and drops it. C++ holds only the base class,
            # whose `wait` would never return.
            self._kept.append(work)
        return work

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        opts = opts or c10d.AllreduceCoalescedOptions()
        return self._run(opts, tensors, *(_in_place("allreduce", each, opts) for each in tensors))

    def reduce(self, tensors: Any, opts: Any = None, *more: Any, **short: Any) -> Work:
        if type(opts) is not c10d.ReduceOptions:
            opts = options_of(c10d.ReduceOptions, "root op timeout", opts, *more, **short)
        tensor = only(tensors)
        return self._run(opts, [tensor], _in_place("reduce", tensor, opts, root=opts.rootRank))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> Work:
        if type(opts) is not c10d.AllgatherOptions:
            opts = options_of(c10d.AllgatherOptions, "timeout", opts, **short)
        out = list_of(outputs)
        return self._run(opts, out, ("allgather", only(inputs), out, {}))

    def allgather_coalesced(self, outputs: Any, inputs: list[Tensor], opts: Any = None) -> Work:
        """`outputs` has a list for each rank, with a tensor for each input."""
        columns = zip(inputs, zip(*outputs, strict=True), strict=True)
        calls: list[Call] = [("allgather", data, list(out), {}) for data, out in columns]
        results = [tensor for row in outputs for tensor in row]
        return self._run(opts or c10d.AllgatherOptions(), results, *calls)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        call: Call = "allgather", input, rows_of(output, self.group.size), {}
        return self._run(opts or c10d.AllgatherOptions(), [output], call)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        calls: list[Call] = [
            ("allgather", data, rows_of(out, self.group.size), {})
            for out, data in zip(outputs, inputs, strict=True)
        ]
        return self._run(opts or c10d.AllgatherOptions(), outputs, *calls)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, *more: Any, **short: Any) -> Work:
        if type(opts) is not c10d.GatherOptions:
            opts = options_of(c10d.GatherOptions, "root timeout", opts, *more, **short)
        out = list_of(outputs) if opts.rootRank == self.group.rank else None
        return self._run(opts, out or [], ("gather", only(inputs), out, {"root": opts.rootRank}))

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        out = rows_of(output, self.group.size) if opts.rootRank == self.group.rank else None
        return self._run(opts, [output], ("gather", input, out, {"root": opts.rootRank}))

    def scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, *more: Any, **short: Any
    ) -> Work:
        if type(opts) is not c10d.ScatterOptions:
            opts = options_of(c10d.ScatterOptions, "root timeout", opts, *more, **short)
        data, out = list_of(inputs) if opts.rootRank == self.group.rank else None, only(outputs)
        return self._run(opts, [out], ("scatter", data, out, {"root": opts.rootRank}))

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, *more: Any, **short: Any
    ) -> Work:
        if type(opts) is not c10d.ReduceScatterOptions:
            opts = options_of(c10d.ReduceScatterOptions, "op timeout", opts, *more, **short)
        out = only(outputs)
        return self._run(opts, [out], _scattered(list_of(inputs), out, opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        opts, size = opts or c10d.ReduceScatterOptions(), self.group.size
        pairs = zip(outputs, inputs, strict=True)
        calls = [_scattered(rows_of(data, size), out, opts) for out, data in pairs]
        return self._run(opts, outputs, *calls)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        call: Call = "alltoall", list(inputs), list(outputs), {}
        return self._run(opts or c10d.AllToAllOptions(), outputs, call)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
        **short: Any,
    ) -> Work:
        if type(opts) is not c10d.AllToAllOptions:
            opts = options_of(c10d.AllToAllOptions, "timeout", opts, **short)
        data = rows_of(input, self.group.size, input_split_sizes)
        out = rows_of(output, self.group.size, output_split_sizes)
        return self._run(opts, [output], ("alltoall", data, out, {}))

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _run(self, opts: Any, results: list[Any], *calls: Call) -> Work:
        """Unless it is asynchronous it runs here, which saves handing it to another thread."""
        is_async, timeout, started = opts.asyncOp, self._timeout_of(opts), []
        try:
            for name, data, out, arguments in calls:
                method = getattr(self.group, "i" + name if is_async else name)
                if out is not None:
                    arguments["out"] = memory_of(out)
                if data is not None:
                    operation = method(memory_of(data), timeout=timeout, **arguments)
                else:
                    operation = method(timeout=timeout, **arguments)
                if is_async:
                    started.append(operation)
            self._calls += 1
        except NoValues:
            pass
        except OSError as error:
            raise translated(error) from None
        return Work(started, results)

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        """It is never asynchronous: a later call must not come between its steps."""
        op, operand = reduction_of(opts, tensor)
        if operand is not tensor:
            raise ValueError("sparse tensors can be summed or averaged, but not scaled")
        try:
            _sparse.allreduce(self.group, tensor, op, self._timeout_of(opts))
        except OSError as error:
            raise translated(error) from None
        self._calls += 1
        return Work((), [tensor])

    def _timeout_of(self, opts: Any) -> float:
        timeout: timedelta = opts.timeout
        return timeout.total_seconds() if timeout > _ZERO else self.timeout

    # Point to point

    def send(self, tensors: Any, rank: int, tag: int = 0) -> Work:
        return self._transfer(Transfer, self.group.isend, only(tensors), rank, tag)

    def recv(self, tensors: Any, rank: int, tag: int = 0) -> Work:
        return self._transfer(Receive, self.group.irecv_into, only(tensors), rank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self._transfer(Receive, self.group.irecv_into, only(tensors), ferrule.ANY, tag)

    recvAnysource = recv_anysource

    def _transfer(
        self, kind: type[Transfer], start: Any, tensor: Tensor, rank: Any, tag: int
    ) -> Work:
        try:
            return kind(start(memory_of(tensor), rank, tag=tag), tensor, rank, self.timeout)
        except NoValues:
            return Work((), [tensor])
        except OSError as error:
            raise translated(error) from None

    # Its life, and what PyTorch asks about it

    def shutdown(self) -> None:
        try:
            self.group.close()
        except OSError as error:
            raise translated(error) from None

    def abort(self) -> None:
        self.group.abort("its process group was aborted")

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout.total_seconds()

    def getBackendName(self) -> str:
        return NAME

    def _get_backend(self, device: torch.device) -> Any:
        return _Abilities()

    get_backend, _get_backend_name = _get_backend, getBackendName

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    # The base class keeps these in its compiled back ends, so with none it would forget them.

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name, group_desc = property(getGroupName), property(getGroupDesc)


def _in_place(name: str, tensor: Tensor, opts: Any, **arguments: Any) -> Call:
    arguments["op"], operand = reduction_of(opts, tensor)
    return name, operand, None if operand is tensor else tensor, arguments


def _scattered(rows: Any, out: Tensor, opts: Any) -> Call:
    op, operand = reduction_of(opts, rows)
    return "reduce_scatter", operand, out, {"op": op}


def _hide_from_the_compiler(*classes: type) -> None:
    """C++ calls these from within a compiled DDP, and `torch.compile` would trace into them."""
    skip = eval_frame._FrameAction.SKIP
    for kind in classes:
        for member in vars(kind).values():
            if isinstance(member, types.FunctionType):
                strategy = eval_frame._FrameExecStrategy(skip, skip)
                eval_frame.set_code_exec_strategy(member.__code__, strategy)


_hide_from_the_compiler(ProcessGroup, Work, Transfer, Receive)
