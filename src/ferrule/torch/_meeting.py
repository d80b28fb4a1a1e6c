"""Forms a group through PyTorch's store, on the one address by which its members reach rank 0.

Each key is deleted once it has been read, because PyTorch gives a later group the same prefix.
"""

import contextlib
import ipaddress
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

import ferrule
from ferrule._connect.encryption import place
from ferrule.torch._errors import Error, Timeout, translated

_ALL_HERE = "ferrule/all here"


def meet(
    store: dist.Store, rank: int, size: int, timeout: float, options: dict[str, Any]
) -> ferrule.Group:
    mail = _Mail(store, rank, size, timedelta(seconds=timeout))
    options = dict(options)
    host = options.pop("host", None)
    store.set(mail.cards[rank], f"{place().hex()} {host or _address_of_this_host(store)}")
    if rank == 0:
        cards = [mail.take(key).decode().partition(" ")[::2] for key in mail.wait(mail.cards)]
        host = host or _address_for(cards)
        mail.set(_ALL_HERE, b"1")
    else:
        mail.get(_ALL_HERE)  # A timeout here can say who is missing.
        host = None
    try:
        return ferrule.Group(
            rank=rank, size=size, store=mail, host=host, timeout=timeout, **options
        )
    except OSError as error:
        raise translated(error) from None


class _Mail:
    """The store that the group sees. What rank 0 sets goes to each of the others."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._timeout = store, rank, timeout
        self.cards = [f"ferrule/host/{each}" for each in range(size)]

    def set(self, key: str, value: bytes) -> None:
        for rank in range(1, len(self.cards)):
            self._store.set(f"{key}/{rank}", value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes:
        return self.take(*self.wait([f"{key}/{self._rank}"]))

    def wait(self, keys: list[str]) -> list[str]:
        try:
            self._store.wait(keys, self._timeout)
        except dist.DistNetworkError:
            raise
        except RuntimeError as error:  # of a kind that differs from store to store
            late = [rank for rank, key in enumerate(self.cards) if not self._store.check([key])]
            seconds = self._timeout.total_seconds()
            raise Timeout(f"ranks {late} did not come to the group in {seconds:g} s") from error
        return keys

    def take(self, key: str) -> bytes:
        value = self._store.get(key)
        with contextlib.suppress(RuntimeError):  # not every store can
            self._store.delete_key(key)
        return value


def innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _address_for(cards: list[tuple[str, str]]) -> str:
    """For rank 0, from each rank's host and its address there, which may be empty."""
    here, own = cards[0]
    remote = [address for where, address in cards if where != here]
    if not remote:
        return "127.0.0.1"
    if found := next(map(_address_towards, filter(None, remote)), "") or own:
        return found
    raise Error(
        "the ranks are on several hosts, and no host's name has an address other than loopback; "
        'give each rank its own, as in pg_options={"host": "10.0.0.1"}'
    )


def _address_of_this_host(store: dist.Store) -> str:
    inner = innermost(store)
    return _address_towards(
        inner.host if isinstance(inner, dist.TCPStore) else socket.gethostname()
    )


def _address_towards(host: str) -> str:
    """The local address of the route there; empty if that is loopback, or if there is none."""
    with contextlib.suppress(OSError):
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        for family, kind, _, _, target in sorted(found, key=lambda entry: entry[0]):  # IPv4 first
            with contextlib.suppress(OSError), socket.socket(family, kind) as sock:
                sock.connect(target)  # which sends nothing
                address = ipaddress.ip_address(sock.getsockname()[0])
                if not (address.is_loopback or (address.version == 6 and address.is_link_local)):
                    return str(address)
    return ""
