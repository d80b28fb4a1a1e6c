"""Joins the protocol to links, and lets threads and event loops wait on the result."""
