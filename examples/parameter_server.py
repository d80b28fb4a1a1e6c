"""Three worker processes fit a linear model, through a server that averages their gradients."""

import multiprocessing

import numpy as np

import ferrule

TRUTH = np.array([2.0, -3.0, 0.5])
WORKERS = 3


def work(address, seed):
    inputs = np.random.default_rng(seed).normal(size=(200, len(TRUTH)))
    outputs = inputs @ TRUTH
    with ferrule.connect(address) as server:
        while True:
            try:
                weights = server.recv_array()
            except ferrule.Closed:  # a server that died would raise PeerLost
                return
            server.send_array(inputs.T @ (inputs @ weights - outputs) / len(inputs))


def main():
    spawn = multiprocessing.get_context("spawn")
    with ferrule.listen("127.0.0.1:0") as listener:
        for seed in range(WORKERS):
            spawn.Process(target=work, args=(str(listener.address), seed)).start()
        workers = [listener.accept(timeout=60) for _ in range(WORKERS)]

    weights = np.zeros_like(TRUTH)
    for _ in range(50):
        for worker in workers:
            worker.send_array(weights)
        weights -= 0.5 * np.mean([worker.recv_array() for worker in workers], axis=0)
    for worker in workers:
        worker.close()
    print("learned", weights.round(3).tolist())


if __name__ == "__main__":
    main()
