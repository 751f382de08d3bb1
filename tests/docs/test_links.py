"""Every relative link and anchor in the manual and the changelog resolves."""

import re
from itertools import pairwise
from urllib.parse import urlsplit

import pytest

from tests.docs.pages import DOCS, PAGES, ROOT, parse_page


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = [text.content for tag, text in pairwise(parse_page(page)) if tag.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_relative_links(page):
    tokens = [token for token in parse_page(page) if token.type in ("link_open", "image")]
    links = [urlsplit(token.attrs.get("href") or token.attrs["src"]) for token in tokens]
    return [link for link in links if not link.scheme]


def is_link_valid(page, link):
    target = page.parent / link.path if link.path else page
    return target.exists() and (not link.fragment or link.fragment in find_anchors(target))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert [link.geturl() for link in find_relative_links(page) if not is_link_valid(page, link)] == []


def test_readme_links_to_every_page():
    linked_pages = {ROOT / link.path for link in find_relative_links(ROOT / "README.md")}
    assert set(DOCS.glob("*.md")) <= linked_pages
