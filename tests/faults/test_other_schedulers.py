"""Green threads and trio are refused by name, at once."""

import pytest

from tests.faults.kit import PATIENCE
from tests.faults.programs import running

PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}
ORDERS = {
    "patched first": "{patch}\nimport ferrule",
    "imported first": "import ferrule; ferrule.connect\n{patch}",
    "used first": "import ferrule; ferrule.listen('127.0.0.1:0').close()\n{patch}",
}
OPEN = """
for call in ferrule.listen, ferrule.connect, ferrule.Node:
    try:
        call("127.0.0.1:1" if call is ferrule.connect else "127.0.0.1:0")
    except ferrule.Error as error:
        print(error)
"""


def output_of(folder, source):
    with running(folder, source) as program:
        output, errors = program.communicate(timeout=PATIENCE)
    assert program.returncode == 0, errors
    return output.splitlines()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("library", PATCHES)
def test_monkey_patching_is_refused(tmp_path, library, order):
    lines = output_of(tmp_path, ORDERS[order].format(patch=PATCHES[library]) + OPEN)
    assert [f"{library}'s monkey-patching" in line for line in lines] == [True] * 3


def test_importing_them_is_no_obstacle(tmp_path):
    source = """
        import eventlet.patcher, gevent.monkey, trio, ferrule
        print(ferrule.listen("127.0.0.1:0").address.host)
    """
    assert output_of(tmp_path, source) == ["127.0.0.1"]


def test_trio_is_refused(tmp_path):
    source = """
        import asyncio, trio
        from ferrule import aio

        async def open_pair():
            listener = await aio.listen("127.0.0.1:0")
            return await asyncio.gather(aio.connect(listener.address), listener.accept())

        async def main():
            for call in (
                lambda: aio.listen("127.0.0.1:0"),
                lambda: aio.connect("127.0.0.1:1"),
                lambda: aio.Node("127.0.0.1:0"),
                client.recv,
                client.probe,
            ):
                try:
                    await call()
                except Exception as error:
                    print(error)

        client, server = asyncio.run(open_pair())
        trio.run(main)
    """
    assert ["trio" in line for line in output_of(tmp_path, source)] == [True] * 5
