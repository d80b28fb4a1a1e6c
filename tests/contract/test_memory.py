import pytest

import ferrule
import ferrule.aio
from tests.contract.values import bits


@pytest.mark.parametrize("module", [ferrule, ferrule.aio])
def test_buffers_are_held_until_closed_or_dropped(module):
    buffers = [bytearray(4), bytearray(4)]
    with module.register([*buffers, b"read-only"]) as memory:
        assert isinstance(memory, module.Memory)
        for buffer in buffers:
            with pytest.raises(BufferError):
                buffer.clear()
    memory.close()
    module.register(buffers[0])
    for buffer in buffers:
        buffer.clear()


def test_bad_buffer_is_refused_and_none_is_held(make):
    good = bytearray(4)
    for bad, error in (make((2, 2)).T, ValueError), ("text", TypeError), (None, TypeError):
        with pytest.raises(error) as caught:
            ferrule.register([good, bad])
        good.append(0)
        assert "contiguous" in str(caught.value) or "bytes-like" in str(caught.value)


def test_transfer_outlives_the_memory_that_it_began_in(mirror, make):
    source, target = make((1000,), "bfloat16"), make((1000,), "bfloat16", 1)
    with ferrule.register([source, target]):
        operation = mirror.irecv_into(target)
    mirror.send(source)
    assert operation.wait() == 2000
    assert bits(target) == bits(source)
