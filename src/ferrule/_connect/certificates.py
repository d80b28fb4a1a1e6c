"""The `ssl` module checks certificates, and carries a one-time key from the server to the client.

It gives up the GIL for every record, so the traffic itself goes through `TlsStream`, with that key.
"""

import contextlib
import os
import ssl
from collections.abc import Callable
from typing import TypeVar

from ferrule._base.errors import AuthenticationError, ProtocolError, printable
from ferrule._connect.handshake import Handshake
from ferrule._protocol.handshake import CERTIFY, MAX_BODY

T = TypeVar("T")

_KEY_SIZE = 32
_MAX_HEARD = 128 << 10  # OpenSSL takes chains of up to 100 KiB


async def carry_key(handshake: Handshake) -> bytes:
    """Returns the key, and sets `handshake.peer_certificate`."""
    exchange = _Exchange(handshake)
    tls = exchange.tls
    await exchange.run(tls.do_handshake)
    if tls.version() != "TLSv1.3":
        handshake.send_last()  # so that the peer gets as far, and can say the same
        raise AuthenticationError(f"the ssl contexts agreed on {tls.version()}; allow TLS 1.3")
    handshake.peer_certificate = tls.getpeercert()
    handshake.peer_der = tls.getpeercert(binary_form=True)
    if handshake.is_server:
        key = os.urandom(_KEY_SIZE)
        await exchange.run(lambda: tls.write(key))
    elif len(key := await exchange.run(lambda: tls.read(_KEY_SIZE))) != _KEY_SIZE:
        raise ProtocolError(f"it sent a key of {len(key)} bytes")
    return key


def shown_by(context: ssl.SSLContext, server_hostname: str | None) -> bytes:
    """A server's own certificate, as DER. The `ssl` module tells that only to a client."""
    asking = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    asking.check_hostname, asking.verify_mode = False, ssl.CERT_NONE
    asking.minimum_version = ssl.TLSVersion.TLSv1_3  # in which the client finishes first
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = asking.wrap_bio(down, up, False, server_hostname or None)
    server = context.wrap_bio(up, down, True)
    try:
        for side in client, server, client, server:  # the server may ask for another key share
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
                break
        client.do_handshake()
    except ssl.SSLError as error:
        raise ValueError(
            f"a node's server context needs a certificate and TLS 1.3 ({_describe(error)})"
        ) from None
    certificate = client.getpeercert(binary_form=True)
    assert certificate is not None
    return certificate


class _Exchange:
    def __init__(self, handshake: Handshake) -> None:
        assert handshake.options.ssl is not None
        context = (
            handshake.options.ssl.server if handshake.is_server else handshake.options.ssl.client
        )
        assert context is not None
        self._handshake, self._heard = handshake, 0
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(
            self._incoming, self._outgoing, handshake.is_server, handshake.server_hostname or None
        )

    async def run(self, step: Callable[[], T]) -> T:
        while True:
            try:
                result = step()
            except ssl.SSLWantReadError:
                self._say_output()
            except ssl.SSLError as error:
                self._say_output()
                self._handshake.send_last()
                raise AuthenticationError(_describe(error)) from error.with_traceback(None)
            else:
                self._say_output()
                return result
            _, body = await self._handshake.hear(CERTIFY)
            self._heard += len(body) or MAX_BODY
            if self._heard > _MAX_HEARD:
                raise ProtocolError(f"its certificates take over {_MAX_HEARD} bytes")
            self._incoming.write(body)

    def _say_output(self) -> None:
        while self._outgoing.pending:
            self._handshake.say(CERTIFY, self._outgoing.read(MAX_BODY))


def _describe(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate failed a check: {printable(error.verify_message.encode())}"
    reason = (getattr(error, "reason", None) or type(error).__name__).lower().replace("_", " ")
    _, alert, cause = reason.partition(" alert ")
    return f"it refused us with the TLS alert '{cause}'" if alert else f"TLS failed: {reason}"
