"""The reference matches the code, and the manual shows only commands and flags that exist."""

import re

import pytest

from docs.generate_reference import REFERENCE_PATH, get_flags, load_commands, render_reference
from tests.docs.pages import PAGES, ROOT, find_code_blocks, parse_page

FLAG_PATTERN = r"(?<![\w-])--[a-z][\w-]*"
THIRD_PARTY_FLAGS = {"--use-bp-version-7"}
"""Flags of other programs that the manual shows without their command."""


@pytest.fixture(scope="module")
def flags_by_command():
    return {
        name: {flag for parameter in command.params for flag in get_flags(parameter)} | {"--help"}
        for name, command in load_commands().items()
    }


def find_inline_code(page):
    return [token.content for token in parse_page(page) if token.type == "code_inline"]


def find_invocations(page):
    """Return the arguments of each `dtnd` invocation on `page`, without those passed on after `--`."""
    shell_code = "\n".join([*find_code_blocks(page, "sh", "console"), *find_inline_code(page)])
    invocations = re.findall(r"(?:^|\s|bin/)dtnd +([a-z][^\n#|&;]*)", shell_code.replace("\\\n", " "))
    return [arguments.partition(" -- ")[0] for arguments in invocations]


def test_reference_is_current():
    assert REFERENCE_PATH.read_text() == render_reference(), "run: python docs/generate_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_their_flags_exist(page, flags_by_command):
    groups = {name.split()[0]: set() for name in flags_by_command if " " in name}
    for arguments in find_invocations(page):
        words = arguments.split()
        name = " ".join(words[:2]) if words[0] in groups else words[0]
        known_flags = (groups | flags_by_command).get(name)
        assert known_flags is not None, f"unknown command in: dtnd {arguments}"
        assert set(re.findall(FLAG_PATTERN, arguments)) <= known_flags, f"unknown flag in: dtnd {arguments}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_shown_without_a_command_exist(page, flags_by_command):
    flags = {match[0] for code in find_inline_code(page) if (match := re.match(FLAG_PATTERN, code))}
    assert flags <= THIRD_PARTY_FLAGS.union(*flags_by_command.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_benchmark_and_test_commands_exist(page):
    code = "\n".join(find_inline_code(page))
    modules = re.findall(r"python -m ([\w.]+)", code)
    paths = re.findall(r"(?:python|pytest) (\w+/[\w/.]+)", code)
    paths += [module.replace(".", "/") + ".py" for module in modules]
    assert [path for path in paths if not (ROOT / path).exists()] == []
