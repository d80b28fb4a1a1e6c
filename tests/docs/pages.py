import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def name_of(path):
    return path.name


def blocks(page, *languages):
    return [code for language, code in _FENCED.findall(page.read_text()) if language in languages]


def prose(page):
    return _FENCED.sub("", page.read_text())
