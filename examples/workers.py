"""One thread hands blocks of data to worker processes, each as soon as it is free.

python examples/workers.py
"""

import contextlib
import hashlib
import multiprocessing
import os

import ferrule

WORKERS = 3


def work(address):
    with ferrule.connect(address) as connection, contextlib.suppress(ferrule.Closed):
        while True:
            connection.send(hashlib.sha256(connection.recv()).digest())


def digests_of(blocks, connections):
    digests = [None] * len(blocks)
    left, free, busy = list(enumerate(blocks)), list(connections), {}
    while left or busy:
        while left and free:
            (index, block), connection = left.pop(), free.pop()
            connection.send(block)
            busy[connection.irecv()] = index, connection
        for operation in ferrule.wait(busy):
            index, connection = busy.pop(operation)
            digests[index] = operation.wait()
            free.append(connection)
    return digests


def main():
    with ferrule.listen("127.0.0.1:0") as listener:
        for _ in range(WORKERS):
            address = str(listener.address)
            multiprocessing.get_context("spawn").Process(target=work, args=[address]).start()
        connections = [listener.accept(timeout=60) for _ in range(WORKERS)]

    blocks = [os.urandom(1 << 20) for _ in range(20)]
    assert digests_of(blocks, connections) == [hashlib.sha256(block).digest() for block in blocks]
    print(f"{WORKERS} workers hashed {len(blocks)} blocks over {connections[0].transport}")
    for connection in connections:
        connection.close()


if __name__ == "__main__":
    main()
