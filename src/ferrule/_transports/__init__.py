"""Streams that move bytes and report loss. They know no tags, and never import each other."""
