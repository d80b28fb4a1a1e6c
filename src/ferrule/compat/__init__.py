"""Protocols of other libraries, so that a Python process can take either end."""
