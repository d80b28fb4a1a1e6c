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

_FAILED = b"failed"


def meet(
    store: dist.Store, rank: int, size: int, timeout: float, options: dict[str, Any]
) -> ferrule.Group:
    """Each rank leaves a card that says where it is. Rank 0 answers each with a letter."""
    post, options = _Post(store, size, timedelta(seconds=timeout)), dict(options)
    host = options.pop("host", None)
    store.set(post.cards[rank], f"{place().hex()} {host or _address_of_this_host(store)}")
    try:
        if rank == 0:
            cards = post.read_cards()
            host = host or _address_for(cards)
        else:
            post.take_letter(rank)
            host = None
        return ferrule.Group(
            rank=rank, size=size, store=post, host=host, timeout=timeout, **options
        )
    except OSError as error:
        raise translated(error) from None
    finally:
        if rank == 0 and post.all_came and post.letter is None:
            post.set("", _FAILED)


class _Post:
    """The store that the group sees, which has one value.

    The group reads it again and again. That must not wait in PyTorch's store, where a thread that
    waits holds up all the others.
    """

    def __init__(self, store: dist.Store, size: int, timeout: timedelta) -> None:
        self._store, self._timeout = store, timeout
        self.cards = [f"ferrule/card/{rank}" for rank in range(size)]
        self.letter: bytes | None = None
        self.all_came = False

    def get(self, _key: str) -> bytes | None:
        return self.letter

    def set(self, _key: str, value: bytes) -> None:
        self.letter = value
        for card in self.cards:
            self._delete(card)
        for rank in range(1, len(self.cards)):
            self._store.set(f"ferrule/letter/{rank}", value)

    def read_cards(self) -> list[tuple[str, str]]:
        self._wait(self.cards)
        self.all_came = True
        return [self._store.get(card).decode().partition(" ")[::2] for card in self.cards]

    def take_letter(self, rank: int) -> None:
        self._wait([key := f"ferrule/letter/{rank}"])
        self.letter = self._store.get(key)
        self._delete(key)
        if self.letter == _FAILED:
            raise Error("rank 0 could not start the group; its own error says why")

    def _wait(self, keys: list[str]) -> None:
        try:
            self._store.wait(keys, self._timeout)
        except dist.DistNetworkError:
            raise
        except RuntimeError as error:  # of a kind that differs from store to store
            late = [rank for rank, card in enumerate(self.cards) if not self._store.check([card])]
            seconds = self._timeout.total_seconds()
            raise Timeout(
                f"ranks {late or [0]} did not come to the group in {seconds:g} s"
            ) from error

    def _delete(self, key: str) -> None:
        with contextlib.suppress(RuntimeError):  # not every store can
            self._store.delete_key(key)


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
