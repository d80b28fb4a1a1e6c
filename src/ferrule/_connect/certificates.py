"""The `ssl` module checks certificates, and carries a one-time key from the server to the client.

It gives up the GIL for every record, so the traffic itself goes through `TlsStream`, with that key.
"""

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
    if handshake.is_server:
        key = os.urandom(_KEY_SIZE)
        await exchange.run(lambda: tls.write(key))
    elif len(key := await exchange.run(lambda: tls.read(_KEY_SIZE))) != _KEY_SIZE:
        raise ProtocolError(f"it sent a key of {len(key)} bytes")
    return key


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
