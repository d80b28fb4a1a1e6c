"""A reader pulls the blocks that it wants from another process's cache, all at once."""

import multiprocessing

import numpy as np

import ferrule

BLOCKS, BLOCK_SIZE = 64, 256 << 10


def hold_cache(address):
    cache = np.arange(BLOCKS, dtype=np.uint8).repeat(BLOCK_SIZE)  # block n is full of n
    with ferrule.connect(address) as reader, reader.expose(cache) as region:
        reader.send(region.key)
        reader.recv()  # the gets need no call here: this only waits for the reader to finish


def main():
    with ferrule.listen("127.0.0.1:0") as listener:
        spawn = multiprocessing.get_context("spawn")
        spawn.Process(target=hold_cache, args=(str(listener.address),)).start()
        holder = listener.accept(timeout=60)

    wanted = [3, 41, 7, 63]
    blocks = np.empty((len(wanted), BLOCK_SIZE), np.uint8)
    with holder:
        key = holder.recv()
        gets = [
            holder.iget(key, block, offset=number * BLOCK_SIZE)
            for number, block in zip(wanted, blocks, strict=True)
        ]
        for get in gets:
            get.wait()
        holder.send(b"done")
    print("pulled blocks full of", [np.unique(block).item() for block in blocks])


if __name__ == "__main__":
    main()
