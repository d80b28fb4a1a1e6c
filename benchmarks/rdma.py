"""Measures ferrule over RDMA beside perftest's ib_send_lat and ib_read_bw, between two hosts.

    python -m benchmarks.rdma SERVER --via "ssh SERVER cd ferrule '&&'"

SERVER is its address on the RDMA network. Both hosts need perftest, and this project and Python at
the same paths. Without --via the server runs here, as it does in the guest of tools/rdma-vm.
Routing picks the device for both programs, since perftest with -R ignores a source address.
"""

import argparse
import contextlib
import json
import re
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

import ferrule
from benchmarks.tables import print_table

MIB = 1 << 20
PERFTEST_PORT = 18515


def serve(host):
    with ferrule.listen(f"rdma://{host}:0") as listener:
        print(listener.address, flush=True)
        with listener.accept(timeout=60) as connection:
            pings, messages = json.loads(connection.private_data)
            buffer = bytearray(MIB)
            for _ in range(pings):
                connection.send(connection.recv())
            for number in range(messages + 1):
                if connection.recv_into(buffer) != MIB or buffer[-1] != number % 256:
                    raise RuntimeError("a payload arrived wrong")


@contextlib.contextmanager
def server_process(args, command):
    command = [*shlex.split(args.via), *command]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
            process.wait(60)
        finally:
            process.kill()


def write_calls():
    """On a software device, each post of a send is one of these."""
    return int(re.search(r"syscw: (\d+)", Path("/proc/thread-self/io").read_text())[1])


def with_ferrule(args):
    plan = json.dumps([args.pings, args.messages]).encode()
    with server_process(
        args, [sys.executable, "-m", __spec__.name, "--serve", args.server]
    ) as peer:
        address = peer.stdout.readline().strip()
        with ferrule.connect(address, private_data=plan) as connection:
            trips, calls = [], write_calls()
            for _ in range(args.pings):
                start = time.perf_counter()
                connection.send(b"12345678")
                connection.recv()
                trips.append(time.perf_counter() - start)
            calls = write_calls() - calls
            data = bytearray(MIB)
            connection.send(data)
            start = time.perf_counter()
            for number in range(1, args.messages + 1):
                data[-1] = number % 256
                connection.send(data)
            seconds = time.perf_counter() - start
    return {
        "latency_us": statistics.median(trips) / 2 * 1e6,
        "1MiB_MB_per_s": args.messages * MIB / seconds / 1e6,
        "writes_per_ping": calls / args.pings,
    }


def perftest(args, program, size, count, column):
    common = [program, "-R", "-F", "-p", str(PERFTEST_PORT), "-s", str(size), "-n", str(count)]
    with server_process(args, common):
        for _ in range(20):  # it does not say when it is listening
            time.sleep(1)
            run = subprocess.run([*common, args.server], capture_output=True, text=True)
            if row := re.search(rf"^ {size} +{count} .*", run.stdout, re.MULTILINE):
                return float(row[0].split()[column])
        raise RuntimeError(f"{program} failed: {run.stdout}{run.stderr}")


def with_perftest(args):
    return {
        "latency_us": perftest(args, "ib_send_lat", 8, args.pings, 4),
        "1MiB_MB_per_s": perftest(args, "ib_read_bw", MIB, args.messages, 3) * MIB / 1e6,
    }


def main():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("server")
    parser.add_argument("--via", default="", help="what to put before a command for the server")
    parser.add_argument("--pings", type=int, default=10_000)
    parser.add_argument("--messages", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.server)
    rounds = {"ferrule": [], "perftest": []}
    for _ in range(args.rounds):
        rounds["ferrule"].append(with_ferrule(args))
        rounds["perftest"].append(with_perftest(args))
    pairs = zip(rounds["ferrule"], rounds["perftest"], strict=True)
    rounds["ratio"] = [{key: ours[key] / theirs[key] for key in theirs} for ours, theirs in pairs]
    print_table("program", rounds)


if __name__ == "__main__":
    main()
