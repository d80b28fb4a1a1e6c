"""UCX's connection managers and its TCP transport."""
