"""A prefill process hands paged cache blocks to a decode process, while it goes on computing.

    python examples/prefill_decode.py

Each has a tensor for each layer, and numbers its own pages. Prefill says where a request lies.
Decode pulls it from every layer in one call, whose notice tells prefill that the pages are free.
"""

import contextlib
import multiprocessing

import torch

import ferrule

LAYERS, PAGES, PAGE_TOKENS, WIDTH = 4, 32, 16, 128
PAGE_BYTES = PAGE_TOKENS * WIDTH * torch.bfloat16.itemsize
PROMPT_LENGTHS = 200, 37, 310, 16, 150, 401  # more than the cache holds at once
FREED = 1  # a tag


def new_cache():
    """For each layer, the pages of keys and then those of values."""
    return [torch.zeros(2, PAGES, PAGE_TOKENS, WIDTH, dtype=torch.bfloat16) for _ in range(LAYERS)]


def offsets_of(pages):
    """Where these pages' keys and values lie in every layer, in bytes from the first layer."""
    return (torch.arange(2 * LAYERS)[:, None] * PAGES + torch.tensor(pages)).ravel() * PAGE_BYTES


def slots_of(pages, length):
    """The page of each token, and its place there."""
    positions = torch.arange(length)
    return torch.tensor(pages)[positions // PAGE_TOKENS], positions % PAGE_TOKENS


def attend(states, keys, values):
    return states + torch.softmax(states @ keys.T / WIDTH**0.5, dim=-1) @ values


def run_prompt(request, length):
    """A stand-in for a model: yields the keys and values of each layer."""
    random = torch.Generator().manual_seed(request)
    states = torch.randn(length, WIDTH, generator=random)
    for _ in range(LAYERS):
        keys_and_values = states @ torch.randn(2, WIDTH, WIDTH, generator=random) / WIDTH**0.5
        states = attend(states, *keys_and_values)
        yield keys_and_values.bfloat16()


def next_state(layers):
    state = torch.ones(1, WIDTH)
    for keys_and_values in layers:
        state = attend(state, *keys_and_values.float())
    return state


def prefill(address):
    torch.set_num_threads(1)  # so that both processes round alike
    cache, free, lent = new_cache(), list(range(PAGES)), {}
    with ferrule.connect(address) as decoder, decoder.expose(cache) as region:
        decoder.send(region.key)
        for request, length in enumerate(PROMPT_LENGTHS):
            needed = -(-length // PAGE_TOKENS)
            while len(free) < needed:
                free += lent.pop(int(decoder.recv(tag=FREED)))
            pages = lent[request] = [free.pop() for _ in range(needed)]
            page, place = slots_of(pages, length)
            for layer, keys_and_values in zip(cache, run_prompt(request, length), strict=True):
                layer[:, page, place] = keys_and_values
            decoder.send_tree((request, length, pages))
        while lent:
            del lent[int(decoder.recv(tag=FREED))]


def decode(prefiller):
    torch.set_num_threads(1)
    cache, key = new_cache(), prefiller.recv()
    while True:
        request, length, theirs = prefiller.recv_tree()
        ours = torch.randperm(PAGES)[: len(theirs)].tolist()
        prefiller.get_many(
            key,
            offsets_of(theirs),
            PAGE_BYTES,
            into=cache,
            at=offsets_of(ours),
            notify=b"%d" % request,
            tag=FREED,
        )
        page, place = slots_of(ours, length)
        state = next_state(layer[:, page, place] for layer in cache)
        same = torch.equal(state, next_state(run_prompt(request, length)))
        verdict = "the same as" if same else "DIFFERENT from"
        print(f"request {request}: {2 * LAYERS * len(ours)} blocks, {verdict} a local prefill")


def main():
    with ferrule.listen("127.0.0.1:0") as listener:
        spawn = multiprocessing.get_context("spawn")
        spawn.Process(target=prefill, args=(str(listener.address),)).start()
        with listener.accept(timeout=300) as prefiller, contextlib.suppress(ferrule.Closed):
            decode(prefiller)


if __name__ == "__main__":
    main()
