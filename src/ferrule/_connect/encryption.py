"""The part of a handshake that starts TLS: certificates if there are any, and then the shared key.

docs/wire-protocol.md gives the steps. This is loaded only when a secret or `ssl` is in force.
"""

import functools
import hashlib
import hmac
import importlib.util
import os

from ferrule._base.errors import AuthenticationError, TransportUnavailable
from ferrule._connect.handshake import Handshake
from ferrule._progress.service import close_before_libraries
from ferrule._protocol.handshake import TERMS, Codec, Terms
from ferrule._runtime.tasks import readable
from ferrule._transports.tls import libssl
from ferrule._transports.tls.stream import TlsStream, configure

# How a server, and then its client, learn that a key does not fit.
_WRONG_KEY = ("binder does not verify", "alert illegal parameter", "alert decrypt error")


def _libraries() -> list[str]:
    """Python's own comes first, since that is the one which the installation keeps up to date."""
    spec = importlib.util.find_spec("_ssl")
    own = [spec.origin] if spec and spec.origin and spec.has_location else []
    return [*own, "libssl.so.4", "libssl.so.3", "libssl.so.1.1"]


@functools.cache
def require_openssl() -> None:
    reasons = []
    for library in _libraries():
        try:
            libssl.load(library)
            configure()
        except OSError as error:
            reasons.append(str(error))
        else:
            close_before_libraries()  # OpenSSL frees itself at exit, while sends may still go on
            return
    raise TransportUnavailable(
        f"a secret or ssl needs OpenSSL 1.1.1 or later ({'; '.join(reasons)}); install libssl3 "
        "(on Fedora, openssl-libs)"
    )


def derive_key(transcript: bytes, secret: bytes | None, carried: bytes = b"") -> bytes:
    """HKDF of RFC 5869, for one block."""
    extracted = hmac.digest(transcript, carried + (secret or b""), "sha256")
    return hmac.digest(extracted, b"ferrule psk\x01", "sha256")


def place() -> bytes:
    """Names this running kernel and network namespace. It is all zeros if they are not known."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            namespace = os.readlink(b"/proc/thread-self/ns/net")
            return hashlib.sha256(file.read() + namespace).digest()[: len(Terms.NOWHERE)]
    except OSError:
        return Terms.NOWHERE


async def start_tls(handshake: Handshake) -> None:
    """After the hellos in the clear. From then on, what `handshake` says is encrypted."""
    options, carried, is_server = handshake.options, b"", handshake.is_server
    if options.ssl is not None:
        from ferrule._connect.certificates import carry_key

        carried = await carry_key(handshake)
    handshake.flush()
    key = derive_key(handshake.codec.transcript(), options.secret, carried)
    tls = handshake.tls = TlsStream(key, is_server=is_server)
    tls.feed(bytes(handshake.codec.unread))
    handshake.codec = Codec(is_server=is_server)
    while not _shake_hands(handshake, tls):
        await readable(handshake.sock.fileno())
        handshake.read()
    terms = Terms(not options.encrypt, place(), str(handshake.peer_address))
    handshake.say(TERMS, terms.encode())


def _shake_hands(handshake: Handshake, tls: TlsStream) -> bool:
    try:
        done = tls.shake_hands()
    except AuthenticationError as error:
        handshake.send_last(tls.take_output())
        if str(error).endswith(_WRONG_KEY):
            raise AuthenticationError("the secrets differ") from None
        raise AuthenticationError(f"it did not prove the secret (TLS: {error})") from None
    handshake.send(tls.take_output())
    return done


async def hear_terms(handshake: Handshake) -> None:
    _, body = await handshake.hear(TERMS)
    terms = Terms.decode(body)
    handshake.stays_encrypted = handshake.options.encrypt or not terms.allows_clear
    handshake.forwarded = terms.peer_address != str(handshake.local_address())
    # Someone with a process on each of two hosts could pass the tokens on, and sit in between.
    if terms.place == Terms.NOWHERE:
        handshake.shm_obstacle = "a side cannot read /proc, so it may be on another host"
    elif terms.place != place():
        handshake.shm_obstacle = "the peer is on another host, or in another network namespace"
