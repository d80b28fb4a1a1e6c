"""How groups form, break and change. All of it runs on the service thread."""
