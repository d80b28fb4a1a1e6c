"""A resolver that knows one name, with whatever addresses a test gives it."""

import socket

NAME = "many.test"
_getaddrinfo = socket.getaddrinfo


def resolve_to(monkeypatch, *hosts):
    def getaddrinfo(host, port, *args, flags=0, **options):
        known = host in (NAME, NAME.encode()) and not flags & socket.AI_NUMERICHOST
        return [
            row
            for each in (hosts if known else [host])
            for row in _getaddrinfo(each, port, *args, flags=socket.AI_NUMERICHOST, **options)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
