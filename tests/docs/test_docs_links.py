import re

import pytest

from tests.docs.pages import PAGES, ROOT, name_of, prose


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_paths_lead_somewhere(page):
    assert not [link for link in links(page) if not resolves(page, link)]
    folders = "benchmarks|docs|examples|src|tests|tools"
    paths = re.findall(rf"`((?:{folders})/[\w./-]*)`", prose(page))
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_the_readme_links_to_every_page():
    readme, *manual = PAGES
    linked = {ROOT / link.partition("#")[0] for link in links(readme)}
    assert not set(manual) - linked
