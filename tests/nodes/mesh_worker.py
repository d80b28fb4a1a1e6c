"""One node of a full mesh. Each round it dials every peer at once and swaps numbered messages.

It prints a line of JSON at each step, and reads one before it takes the next.
"""

import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import ferrule

WAIT = 60
MESSAGES = 20


def report(value):
    print(json.dumps(value), flush=True)
    return json.loads(sys.stdin.readline())


def visit(node, rank, peer, address, delay):
    time.sleep(delay)
    connection = node.connect(address, timeout=WAIT)
    for number in range(MESSAGES):
        connection.send(b"%d %d %d" % (rank, peer, number))
    for number in range(MESSAGES):
        assert connection.recv(timeout=WAIT) == b"%d %d %d" % (peer, rank, number)
    return connection


def run_round(pool, rank, seed, transport, longest_delay):
    chance = random.Random(seed * 100 + rank)
    with ferrule.Node("127.0.0.1:0", transports=[transport]) as node:
        addresses = report(str(node.address))
        visits = [
            pool.submit(visit, node, rank, peer, address, chance.random() * longest_delay)
            for peer, address in enumerate(addresses)
            if peer != rank
        ]
        connections = [future.result() for future in visits]
        report("exchanged")
        try:
            raise AssertionError(f"one too many: {node.accept(timeout=0.01)}")
        except TimeoutError:
            pass
        assert all(each.stats()["messages_received"] == MESSAGES for each in connections)
        assert all(each.transport == transport and not each.closed for each in connections)
        report(len(set(connections)))


if __name__ == "__main__":
    with ThreadPoolExecutor(16) as pool:
        while orders := report("ready"):
            run_round(pool, *orders)
