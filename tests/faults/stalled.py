"""Calls that wait for a stopped peer."""

from tests.faults.kit import MiB, background


def expose(my):
    my.region = my.connection.expose(bytearray(MiB), writable=True)
    return my.region.key


def stall_every_kind_of_call(connection, peer):
    """Stops the peer, and starts calls that cannot end without it, each on a thread of its own."""
    # Only over TCP does a region need its owner. Elsewhere an unknown key does.
    key = peer.call(expose) if connection.transport == "tcp" else bytes(16)
    peer.stop()
    large = bytes(32 * MiB)
    operations = {
        "isend": connection.isend(large),
        "irecv": connection.irecv(tag=1),
        "irecv_into": connection.irecv_into(bytearray(8), tag=2),
        "iget": connection.iget(key, bytearray(MiB)),
        "iput": connection.iput(key, bytes(MiB)),
    }
    return {
        **{name: background(operation.wait) for name, operation in operations.items()},
        "send": background(connection.send, large),
        "send_parts": background(connection.send_parts, [b"head", large]),
        "recv": background(connection.recv),
        "recv_into": background(connection.recv_into, bytearray(8), tag=3),
        "recv_parts": background(connection.recv_parts, tag=4),
        "recv_array": background(connection.recv_array, tag=5),
        "probe": background(connection.probe),
        "flush": background(connection.flush),
        "get": background(connection.get, key, bytearray(MiB)),
        "put": background(connection.put, key, bytes(MiB)),
    }
