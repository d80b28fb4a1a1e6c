"""These tests are of an installed wheel, so they are collected only under tools/test-wheels."""

import os

collect_ignore_glob = [] if os.environ.get("FERRULE_WHEEL") else ["test_*.py"]
