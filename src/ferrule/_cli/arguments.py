"""What may be written on the command line, and the options that it stands for."""

import argparse
import math
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import ferrule
from ferrule._cli.failures import Exit, Failure, step
from ferrule._cli.service import MAX_SIZE, SECRET_VARIABLE, TRANSPORTS, TRANSPORTS_VARIABLE

_SIZES = "8,64,512,4K,32K,256K,2M,16M,64M"
_EPILOG = """\
An ADDRESS is host:port for the best transport that works, or has tcp://, shm:// or rdma://
before it to demand one.

Exit status: 0 success, 1 the exchange failed, 2 bad usage, 3 the peer cannot be reached,
4 it refused us or a secret or certificate failed, 5 the transport is not available,
130 interrupted."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # With abbreviations, `--secret WORD` would be taken for `--secret-file`.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, epilog=_EPILOG, formatter_class=formatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise Failure("usage", f"{message}; see `{self.prog} --help`", Exit.USAGE)


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="ferrule", description="Check and measure RDMA, shared memory and TCP.")
    parser.add_argument("--version", action="version", version=f"ferrule {ferrule.__version__}")
    _add_output_options(parser, False)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"ferrule {name}: {summary}.")
        _add_output_options(added, argparse.SUPPRESS)  # they may also stand before the command
        return added

    command("info", "say which transports work on this host, and why the others do not")

    serve = command("serve", "answer ping and bench, until interrupted")
    serve.add_argument("address", metavar="ADDRESS", help="where to listen; port 0 picks one")
    serve.add_argument("--until-end-of-input", action="store_true", help=argparse.SUPPRESS)
    _add_connection_options(serve)

    ping = command("ping", "check any ferrule listener, and time round trips to `ferrule serve`")
    ping.add_argument("address", metavar="ADDRESS", help="where it listens")
    _add_connection_options(ping)
    ping.add_argument(
        "-c", "--count", type=_count, default=100, help="round trips (default: %(default)s)"
    )
    ping.add_argument(
        "-s", "--size", type=_size, default="8", help="bytes in each, as in 8, 4K or 1M"
    )
    _add_timeout(ping, 10)

    bench = command("bench", "measure latency and bandwidth by size, over each transport")
    bench.add_argument(
        "address", metavar="ADDRESS", nargs="?", help="a `ferrule serve` (default: start one here)"
    )
    _add_connection_options(bench)
    bench.add_argument("--sizes", type=_sizes, default=_SIZES, help="(default: %(default)s)")
    bench.add_argument(
        "--duration",
        type=_seconds,
        default=0.15,
        metavar="SECONDS",
        help="of each measurement (default: %(default)s)",
    )
    _add_timeout(bench, 30)
    return parser.parse_args(words)


def read_protection(given: argparse.Namespace) -> dict[str, Any]:
    """The options for a secret, certificates and encryption."""
    options = {"secret": _read_secret(given), "encrypt": given.encrypt}
    if given.key and not given.cert:
        raise Failure("usage", "--key needs --cert", Exit.USAGE)
    if given.command == "serve" and given.ca and not given.cert:
        raise Failure("usage", "a server with --ca needs --cert", Exit.USAGE)
    if given.cert or given.ca or given.server_hostname is not None:
        with step("reading the certificates", Exit.USAGE):
            options |= {"ssl": _context(given), "server_hostname": given.server_hostname}
    return options


def _context(given: argparse.Namespace) -> object:
    import ssl

    serves = given.command == "serve"
    purpose = ssl.Purpose.CLIENT_AUTH if serves else ssl.Purpose.SERVER_AUTH
    context = ssl.create_default_context(purpose, cafile=given.ca)
    if given.cert:
        context.load_cert_chain(given.cert, given.key)
    if given.ca:
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _read_secret(given: argparse.Namespace) -> bytes | None:
    """None leaves it to the library, which reads the environment."""
    if given.secret_file is None:
        return None
    name = f"reading the secret from {given.secret_file}"
    with step(name, Exit.USAGE), open(given.secret_file, "rb") as file:
        secret = file.read(1 << 16).rstrip(b"\r\n")
    if not secret:
        raise Failure(name, "it is empty", Exit.USAGE)
    return secret


def _add_output_options(parser: argparse.ArgumentParser, default: object) -> None:
    parser.add_argument("--json", action="store_true", default=default, help="print JSON")
    parser.add_argument(
        "-v", "--verbose", action="store_true", default=default, help="log each change of state"
    )


def _add_connection_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-t",
        "--transport",
        action="append",
        choices=TRANSPORTS,
        dest="transports",
        help=f"allow only this one; may be repeated (default: ${TRANSPORTS_VARIABLE}, or all)",
    )
    parser.add_argument(
        "--secret-file",
        metavar="FILE",
        help=f"holds the secret that both sides must know (default: ${SECRET_VARIABLE})",
    )
    parser.add_argument("--cert", metavar="FILE", help="this side's certificate chain, as PEM")
    parser.add_argument("--key", metavar="FILE", help="its private key, if --cert lacks that")
    parser.add_argument(
        "--ca", metavar="FILE", help="demand a certificate that one of these signed"
    )
    parser.add_argument(
        "--no-encrypt",
        action="store_const",
        const=False,
        dest="encrypt",
        help="encrypt only the handshake, if the peer says so too",
    )
    if parser.prog.endswith("serve"):
        parser.set_defaults(server_hostname=None)
    else:
        parser.add_argument(
            "--server-hostname", metavar="NAME", help="the name in the server's certificate"
        )


def _add_timeout(parser: argparse.ArgumentParser, default: float) -> None:
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=default,
        metavar="SECONDS",
        help="for connecting, and for each message (default: %(default)s)",
    )


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count from 1 to 999999999")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _size(text: str) -> int:
    if match := re.fullmatch(r"([0-9]{1,9}) ?(?:([KM])(?:I?B)?|B)?", text.strip().upper()):
        size = int(match[1]) << {None: 0, "K": 10, "M": 20}[match[2]]
        if 1 <= size <= MAX_SIZE:
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size from 1 to {MAX_SIZE >> 20}M")


def _sizes(text: str) -> list[int]:
    return sorted({_size(part) for part in text.split(",")})
