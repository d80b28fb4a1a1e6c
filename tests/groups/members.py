"""Groups whose members are threads of the test, or processes."""

import contextlib
import socket

import ferrule
from tests.contract.fronts import Awaited, open_front
from tests.faults.kit import GUEST, background, error_of
from tests.faults.puppet import Puppet

PATIENCE = 60
HOST = GUEST or "127.0.0.1"


@contextlib.contextmanager
def free_address():
    """Its port is bound meanwhile, so nothing else gets it, but only rank 0 listens there."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        yield f"{HOST}:{holder.getsockname()[1]}"


def each(items, function):
    """What it returns for each of them, all at once."""
    futures = [background(function, item) for item in items]
    return [future.result(PATIENCE) for future in futures]


def errors(items, function):
    return each(items, lambda item: error_of(function, item))


class AwaitedGroup(Awaited):
    def run(self, result):
        result = super().run(result)
        if isinstance(result, ferrule.aio.Group | ferrule.aio.Operation):
            return self if result is self.target else AwaitedGroup(result, self.loop)
        return result


def open_group(front, *arguments, **options):
    if front == "blocking":
        return ferrule.Group(*arguments, **options)
    loop = open_front(front).loop
    return AwaitedGroup(None, loop).run(ferrule.aio.Group(*arguments, **options))


@contextlib.contextmanager
def threads(size, front="blocking", **options):
    options.setdefault("timeout", PATIENCE)
    with free_address() as address:
        groups = each(
            range(size), lambda rank: open_group(front, address, rank=rank, size=size, **options)
        )
    try:
        yield groups
    finally:
        each(groups, lambda group: group.abort())
        for group in groups if front != "blocking" else ():
            group.loop.close()


def form(my, address, rank, size, options):
    my.group = ferrule.Group(address, rank=rank, size=size, **{"timeout": PATIENCE, **options})


def call_all(puppets, function, *arguments):
    for puppet in puppets:
        puppet.start(function, *arguments)
    return [puppet.result() for puppet in puppets]


def form_all(puppets, address, **options):
    for rank, puppet in enumerate(puppets):
        puppet.start(form, address, rank, len(puppets), options)
    for puppet in puppets:
        puppet.result()


@contextlib.contextmanager
def processes(size, **options):
    with contextlib.ExitStack() as stack, free_address() as address:
        puppets = [stack.enter_context(Puppet()) for _ in range(size)]
        form_all(puppets, address, **options)
        yield puppets
