"""The option `ssl`. The `ssl` module is imported only for those who pass it."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ssl import SSLContext


class Contexts(NamedTuple):
    """None for a side that the given context cannot take."""

    server: "SSLContext | None"
    client: "SSLContext | None"


def check_ssl(name: str, value: Any) -> Contexts | None:
    if value is False:
        return None
    import ssl

    if value is True:
        return Contexts(None, ssl.create_default_context())
    server, client = value if isinstance(value, tuple) and len(value) == 2 else (value, value)
    if not isinstance(server, ssl.SSLContext) or not isinstance(client, ssl.SSLContext):
        raise TypeError(
            f"{name} must be an ssl.SSLContext or a pair of them, not {type(value).__name__}"
        )
    return Contexts(
        None if server.protocol == ssl.PROTOCOL_TLS_CLIENT else server,
        None if client.protocol == ssl.PROTOCOL_TLS_SERVER else client,
    )


def check_hostname(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if value.startswith(".") or "\0" in value:
        raise ValueError(f"{name} is not a host name: {value!r}")
    return value


def check_sides(
    contexts: Contexts | None, server_hostname: str | None, *, listens: bool, dials: bool
) -> None:
    if server_hostname is not None and (contexts is None or not dials):
        raise ValueError("server_hostname is only for connecting with ssl")
    if listens and dials and contexts and contexts.server and contexts.client:
        import ssl

        if contexts.server.verify_mode != ssl.CERT_REQUIRED:
            raise ValueError(
                "a node's server context needs verify_mode = ssl.CERT_REQUIRED, "
                "since connect may return a connection that the peer dialed"
            )
    if contexts is None or ((contexts.server or not listens) and (contexts.client or not dials)):
        return
    if listens and dials:
        raise ValueError(
            "a node listens and connects, so pass ssl=(server_context, client_context)"
        )
    side, purpose = ("server", "CLIENT_AUTH") if listens else ("client", "SERVER_AUTH")
    raise ValueError(
        f"ssl must be a {side}'s context, as from ssl.create_default_context(ssl.Purpose.{purpose})"
    )
