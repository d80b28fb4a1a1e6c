"""Opening connections: listeners, the two sides of the handshake, and nodes."""
