"""A trainer publishes its bfloat16 weights to inference processes, which update in place.

    python examples/publish_weights.py [MODEL]

One of them is killed along the way, and rejoins. MODEL is a causal language model's name or folder,
such as HuggingFaceTB/SmolLM2-135M-Instruct, and needs `transformers`. The default is a tiny model.
"""

import contextlib
import multiprocessing
import sys

import torch

import ferrule

READERS, STEPS = 2, 4


def publish(readers, version, weights):
    """Sends to all at once. Returns the answer of each reader that is still there."""
    sends, answers = {}, {}
    for reader in readers:
        with contextlib.suppress(ferrule.PeerLost):
            sends[reader] = reader.isend_tree((version, weights))
    for reader, send in sends.items():
        with contextlib.suppress(ferrule.PeerLost):
            send.wait()
            answers[reader] = reader.recv_tree()
    return answers


def follow(address, weights, answer):
    """Takes each version into `weights`, until the trainer closes."""
    with ferrule.connect(address) as trainer, contextlib.suppress(ferrule.Closed):
        while True:
            version, _ = trainer.recv_tree(into=(None, weights))
            trainer.send_tree(answer(version))


def load_model(name):
    torch.set_num_threads(1)  # so that every process rounds alike
    if name:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    layers = torch.nn.Embedding(256, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, 256)
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).bfloat16()


def loss_of(model):
    tokens = torch.tensor(list(b"ferrule moves weights"))
    output = model(tokens[None, :-1])
    return torch.nn.functional.cross_entropy(
        getattr(output, "logits", output)[0].float(), tokens[1:]
    )


def infer(address, name):
    model = load_model(name)
    with torch.no_grad():
        follow(address, model.state_dict(), lambda version: (version, loss_of(model).item()))


def train(name=None):
    model = load_model(name)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with ferrule.listen("127.0.0.1:0") as listener:

        def start_reader():
            spawn = multiprocessing.get_context("spawn")
            process = spawn.Process(target=infer, args=(str(listener.address), name))
            process.start()
            return process

        processes = [start_reader() for _ in range(READERS)]
        readers = [listener.accept(timeout=300) for _ in processes]
        for version in range(1, STEPS + 1):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
            if version == 2:
                processes[0].kill()
                processes[0].join()
            elif version == 3:
                processes[0] = start_reader()
                readers.append(listener.accept(timeout=300))

            answers = publish(readers, version, model.state_dict())
            readers = list(answers)
            with torch.no_grad():
                agreeing = list(answers.values()).count((version, loss_of(model).item()))
            print(f"version {version}: {agreeing} of {READERS} readers have the trainer's loss")

    for reader in readers:
        reader.close()


if __name__ == "__main__":
    train(*sys.argv[1:2])
