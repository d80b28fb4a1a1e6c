"""Either end of librdmacm's `rping`.

    python rping.py server HOST:PORT        against  rping -c -a HOST -p PORT -C 10 -V
    python rping.py client HOST:PORT [N]    against  rping -s -a HOST -p PORT -V

The client offers a buffer, which the server reads, and then another, to which it writes that back.
"""

import contextlib
import struct
import sys

import ferrule
from ferrule.compat import verbs

OFFER = struct.Struct("!QII")  # address, key, size
GO_AHEAD = bytes(OFFER.size)
MAX_SIZE = 64 << 10


def serve(address):
    with verbs.listen(address) as listener:
        print("listening on", listener.address, flush=True)
        with listener.accept() as connection, contextlib.suppress(ferrule.Closed):
            while True:
                source, key, size = OFFER.unpack(connection.recv())
                text = bytearray(min(size, MAX_SIZE))
                connection.read(source, key, text)
                print("ping:", bytes(text.rstrip(b"\0")))
                connection.send(GO_AHEAD)

                sink, key, _ = OFFER.unpack(connection.recv())
                connection.write(sink, key, text)
                connection.send(GO_AHEAD)


def ping(address, count="10"):
    text, echo = bytearray(64), bytearray(64)
    with verbs.connect(address) as connection:
        regions = connection.register(text), connection.register(echo, writable=True)
        for number in range(int(count)):
            text[:63] = f"ferrule-ping-{number}: ".encode().ljust(63, b".")
            for region in regions:
                connection.send(OFFER.pack(region.address, region.key, region.size))
                connection.recv()
            if echo != text:
                sys.exit(f"sent {text} but got {echo}")
            print("pong:", echo.rstrip(b"\0").decode())


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("server", "client"):
        sys.exit(__doc__)
    (serve if sys.argv[1] == "server" else ping)(*sys.argv[2:])
