"""The rules of the wire, with no sockets, threads or clock."""
