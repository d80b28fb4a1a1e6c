"""The `ferrule` command. It is built on the public interface, like any other program."""

import json
import logging
import os
import signal
import sys
from collections.abc import Sequence

from ferrule._cli import arguments, bench, info, ping, serve
from ferrule._cli.failures import Exit, Failure

_COMMANDS = {"info": info.run, "serve": serve.run, "ping": ping.run, "bench": bench.run}


def main(words: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    try:
        _run(words)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("ferrule: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Whoever read our output has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Failure as failure:
        if "--json" in words:
            print(json.dumps({"error": failure.reason, "step": failure.step}))
        print(f"ferrule: {failure}", file=sys.stderr)
        return failure.status
    return Exit.OK


def _run(words: Sequence[str]) -> None:
    given = arguments.parse(words)
    if given.verbose or given.command == "serve":
        level = logging.DEBUG if given.verbose else logging.WARNING
        logging.basicConfig(level=level, format="%(asctime)s %(name)s: %(message)s")
    _COMMANDS[given.command](given)
