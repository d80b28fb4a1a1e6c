"""Who drives a connection, and how threads and tasks wait for it."""
