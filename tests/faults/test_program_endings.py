"""However a program ends, its peer reads all that was sent and learns whether it failed."""

import textwrap
import time

import pytest

import ferrule
from tests.faults import kit
from tests.faults.kit import PATIENCE
from tests.faults.programs import read_to_the_end, running

PRELUDE = """
import os, signal, sys, threading, time
ADDRESS = sys.argv[1]

def start(connection=None):
    import ferrule
    connection = connection or ferrule.connect(ADDRESS)
    for number in range(200):
        connection.isend(bytes([number]) * (1 << 20 if number == 100 else 100))
    return connection
"""
SENT = [bytes([number]) * (1 << 20 if number == 100 else 100) for number in range(200)]

IN_THREAD = """
def work():
    connection = start()
    {}
thread = threading.Thread(target=work)
thread.start()
thread.join()
"""
IN_MAIN = """
def main():
    connection = start()
    {}
main()
"""
IN_TASK = """
import asyncio
from ferrule import aio
async def main():
    connection = start(await aio.connect(ADDRESS))
    {}
asyncio.run(main())
"""
CTRL_C = "os.kill(os.getpid(), signal.SIGINT); time.sleep(60)"

# A program, and the reason that its peer is given: None for a clean end.
PROGRAMS = {
    "returns": ("connection = start()", None),
    "raises": ("connection = start(); raise ValueError('hunter2')", "ValueError"),
    "raises Closed": ("connection = start(); import ferrule; raise ferrule.Closed()", None),
    "exits with 0": ("connection = start(); sys.exit(0)", None),
    "exits with text": ("connection = start(); sys.exit('hunter2')", "SystemExit"),
    "Ctrl-C": (f"connection = start(); {CTRL_C}", "KeyboardInterrupt"),
    "has its own excepthook": (
        "connection = start(); sys.excepthook = lambda *_: None; 1 / 0",
        "ZeroDivisionError",
    ),
    "main returns": (IN_MAIN.format("pass"), None),
    "main raises": (IN_MAIN.format("raise KeyError"), "KeyError"),
    "main exits": (IN_MAIN.format("sys.exit()"), None),
    "main exits with 3": (IN_MAIN.format("sys.exit(3)"), "SystemExit"),
    "main gets Ctrl-C": (IN_MAIN.format(CTRL_C), "KeyboardInterrupt"),
    "with, Ctrl-C": (f"with start(): {CTRL_C}", "KeyboardInterrupt"),
    "with, exits with 3": ("with start(): sys.exit(3)", "SystemExit"),
    "with, exits": ("with start(): sys.exit()", None),
    "closes, then raises": ("start().close(); raise ValueError", None),
    "thread returns": (IN_THREAD.format("pass"), None),
    "thread raises": (IN_THREAD.format("raise KeyError"), "KeyError"),
    "thread raises, with a later hook": (
        "import ferrule; ferrule.listen('127.0.0.1:0'); threading.excepthook = lambda _: None"
        + IN_THREAD.format("raise KeyError"),
        "KeyError",
    ),
    "another thread raises": (
        "connection = start(); threading.Thread(target=lambda: 1 / 0).start()",
        None,
    ),
    "pool's job raises": (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def work():\n    connection = start()\n    raise KeyError\n"
        "ThreadPoolExecutor().submit(work).result()",
        "KeyError",
    ),
    "task returns": (IN_TASK.format("pass"), None),
    "task raises": (IN_TASK.format("raise KeyError"), "KeyError"),
    "task exits with 3": (IN_TASK.format("sys.exit(3)"), "SystemExit"),
    "task gets Ctrl-C": (
        IN_TASK.format("os.kill(os.getpid(), signal.SIGINT); await connection.recv()"),
        "KeyboardInterrupt",
    ),
    "async with, raises": (IN_TASK.format("async with connection: raise KeyError"), "KeyError"),
}


def outcome_of(folder, transport, source):
    with (
        ferrule.listen(f"{transport}://{kit.LOOPBACK}") as listener,
        running(folder, PRELUDE + textwrap.dedent(source), listener.address) as program,
    ):
        messages, reason = read_to_the_end(listener.accept(timeout=PATIENCE))
        assert "ferrule:" not in program.communicate(timeout=PATIENCE)[1]
    return messages, reason


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(tmp_path, transport, name):
    source, expected = PROGRAMS[name]
    messages, reason = outcome_of(tmp_path, transport, source)
    assert (len(messages), reason) == (len(SENT), expected)
    assert messages == SENT


WORKER = """
import multiprocessing
{on_import}
def work():
    {body}
if __name__ == "__main__":
    worker = multiprocessing.get_context("{method}").Process(target=work)
    worker.start()
    worker.join()
"""
WORKERS = {
    "raises": ("connection = start(); raise KeyError", "KeyError"),
    "exits with 3": ("connection = start(); sys.exit(3)", "SystemExit"),
    "exits": ("connection = start(); sys.exit()", None),
    "keeps it and returns": ("global kept; kept = start()", None),
    "keeps it and raises": ("global kept; kept = start(); raise KeyError", "KeyError"),
}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("name", WORKERS)
def test_worker(tmp_path, method, name):
    body, expected = WORKERS[name]
    source = WORKER.format(on_import="", body=body, method=method)
    messages, reason = outcome_of(tmp_path, "shm" if method == "fork" else "tcp", source)
    assert (len(messages), reason) == (len(SENT), expected)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("ending, expected", [("pass", None), ("raise KeyError", "KeyError")])
def test_worker_that_connects_on_import(tmp_path, transport, method, ending, expected):
    on_import = "if __name__ != '__main__': import ferrule; kept = ferrule.connect(ADDRESS)"
    source = WORKER.format(on_import=on_import, body=f"start(kept); {ending}", method=method)
    messages, reason = outcome_of(tmp_path, transport, source)
    assert (len(messages), reason) == (len(SENT), expected)


LAST_WORDS = {
    "log handler": """
        import logging, logging.handlers
        class Remote(logging.Handler):
            def emit(self, record):
                connection.send(record.msg)
        logging.getLogger("app").addHandler(logging.handlers.MemoryHandler(9, target=Remote()))
        logging.getLogger("app").warning(b"last")
        connection = start()
    """,
    "atexit, before the import": """
        import atexit
        atexit.register(lambda: connection.send(b"last"))
        connection = start()
    """,
    "atexit, which connects": """
        import atexit
        atexit.register(lambda: globals().update(kept=start()) or kept.send(b"last"))
    """,
    "weakref.finalize": """
        import weakref
        weakref.finalize(start, lambda: connection.send(b"last"))
        connection = start()
    """,
    "finalizer": """
        class Owner:
            def __del__(self):
                self.connection.send(b"last")
                self.connection.close()
        owner = Owner()
        owner.connection = start()
    """,
    "thread that outlives main": """
        connection = start()
        threading.Timer(0.1, connection.send, [b"last"]).start()
    """,
}


@pytest.mark.parametrize("name", LAST_WORDS)
def test_connection_is_open_for_the_programs_own_clean_up(tmp_path, transport, name):
    messages, reason = outcome_of(tmp_path, transport, LAST_WORDS[name])
    assert (len(messages), messages[-1], reason) == (len(SENT) + 1, b"last", None)


NODES = {
    "with": ("with node: start(node.connect(ADDRESS)); raise KeyError", "KeyError"),
    "with, Ctrl-C": (f"with node: start(node.connect(ADDRESS)); {CTRL_C}", "KeyboardInterrupt"),
    "with, exits": ("with node: start(node.connect(ADDRESS)); sys.exit()", None),
    "raises": ("start(node.connect(ADDRESS)); raise KeyError", "KeyError"),
    "returns": ("start(node.connect(ADDRESS))", None),
    "dropped by a thread that raises": (
        """
        def work():
            node = ferrule.Node("127.0.0.1:0")
            start(node.connect(ADDRESS))
            raise KeyError
        threading.Thread(target=work).start()
        time.sleep(0.5)
        """,
        "KeyError",
    ),
    "dropped by a main that exits with 3": (
        """
        def main():
            node = ferrule.Node("127.0.0.1:0")
            start(node.connect(ADDRESS))
            sys.exit(3)
        import atexit; atexit.register(time.sleep, 0.1)
        main()
        """,
        "SystemExit",
    ),
    "closed by a finalizer": (
        """
        class Owner:
            def __del__(self):
                self.node.close()
        owner = Owner()
        owner.node = node
        start(node.connect(ADDRESS))
        """,
        None,
    ),
    "async with": (
        """
        import asyncio, ferrule.aio
        async def main():
            async with ferrule.aio.Node("127.0.0.1:0") as node:
                start(await node.connect(ADDRESS))
                raise KeyError
        asyncio.run(main())
        """,
        "KeyError",
    ),
    "async with, cancelled": (
        """
        import asyncio, ferrule.aio
        async def main():
            async with ferrule.aio.Node("127.0.0.1:0") as node:
                start(await node.connect(ADDRESS))
                asyncio.current_task().cancel()
                await asyncio.sleep(60)
        asyncio.run(main())
        """,
        "CancelledError",
    ),
}


@pytest.mark.parametrize("name", NODES)
def test_node(tmp_path, transport, name):
    body, expected = NODES[name]
    source = f"{PRELUDE}import ferrule\nnode = ferrule.Node('127.0.0.1:0')\n{textwrap.dedent(body)}"
    with (
        ferrule.Node(kit.LOOPBACK, transports=[transport]) as node,
        running(tmp_path, source, node.address) as program,
    ):
        connection = node.accept(timeout=PATIENCE)
        started = time.monotonic()
        messages, reason = read_to_the_end(connection)
        program.wait(PATIENCE)
        assert time.monotonic() - started < 8  # a close that waited in vain would take 10 s
    assert (len(messages), reason) == (len(SENT), expected)
