"""Parse the manual's Markdown pages."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def parse_page(page):
    """Return the block tokens of `page`, each followed by its inline tokens."""
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def find_code_blocks(page, *languages):
    """Return the fenced code blocks of `page` in any of `languages`, in page order."""
    return [token.content for token in parse_page(page) if token.type == "fence" and token.info in languages]


def find_toml_files(page):
    """Return the TOML examples of `page` by file name, which each states in a comment on its first line."""
    blocks = find_code_blocks(page, "toml")
    names = [re.match(r"# ([\w-]+\.toml)\n", block) for block in blocks]
    assert all(names), f"a TOML example in {page.name} does not start with '# NAME.toml'"
    return {name[1]: block for name, block in zip(names, blocks, strict=True)}
