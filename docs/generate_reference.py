"""Generate reference.md from the command line, the scenario models and the metric collectors.

Usage: python docs/generate_reference.py
"""

import json
import math
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib import import_module
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin
from unittest.mock import MagicMock
from urllib.request import ProxyHandler, build_opener

import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from dtnd.agent.registry import CONTROLLERS, ROUTERS
from dtnd.cli import COMMANDS, load_command
from dtnd.link.rate import registry as rate_registry
from dtnd.scenario.model import Scenario
from dtnd.testbed.shapers import metrics as shaper_metrics

REFERENCE_PATH = Path(__file__).with_name("reference.md")
NODE_START_TIMEOUT_S = 60
UNSAMPLED_LABELS = {"dtnd_congestion_actions": ["action"], "dtnd_congestion_q_value": ["state", "action"]}
"""Labels of the metrics for which an idle node has no sample."""
INTRODUCTION = """\
# Reference

Generated from the code by `python docs/generate_reference.py`; do not edit."""


def format_table(headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |" for line in lines)


def get_first_paragraph(text):
    return " ".join((text or "").split("\n\n")[0].split())


def format_names(names):
    return ", ".join(f"`{name}`" for name in names)


def load_commands():
    """Return each command by its full name, such as "plan check"."""
    commands = {}
    for name in COMMANDS:
        app = definition = load_command(name)
        if not isinstance(definition, typer.Typer):
            app = typer.Typer(add_completion=False)
            app.command(name)(definition)
        command = typer.main.get_command(app)
        subcommands = getattr(command, "commands", {"": command})
        commands |= {f"{name} {key}".strip(): subcommand for key, subcommand in subcommands.items()}
    return commands


def get_flags(parameter):
    """Return the spellings of an option, or an empty list for a positional argument."""
    return [flag for flag in (*parameter.opts, *parameter.secondary_opts) if flag.startswith("-")]


def describe_option(option):
    description = get_first_paragraph(option.help)
    if option.default and not isinstance(option.default, bool):
        description += f" Default `{option.default}`."
    return "/".join(get_flags(option)), description.strip()


def render_commands():
    """Render each command with its options. An option that several commands share is described once."""
    commands = load_commands()
    options = {
        name: [describe_option(parameter) for parameter in command.params if get_flags(parameter)]
        for name, command in commands.items()
    }
    use_counts = Counter(option for described in options.values() for option in described)
    shared_options = {}
    for (flag, description), use_count in use_counts.most_common():
        if use_count > 1:
            shared_options.setdefault(flag, description)
    sections = ["## Commands", "Options without a description are [shared options](#shared-options)."]
    for name, command in commands.items():
        arguments = [parameter.name.upper() for parameter in command.params if not get_flags(parameter)]
        shared_flags = [flag for flag, text in options[name] if shared_options.get(flag) == text]
        usage = " ".join(["dtnd", name, *arguments])
        lines = [f"**`{usage}`** {get_first_paragraph(command.help)} {format_names(shared_flags)}".strip()]
        own_options = [
            f"- `{flag}` {text}".strip() for flag, text in options[name] if flag not in shared_flags
        ]
        sections += lines + (["\n".join(own_options)] if own_options else [])
    rows = [(f"`{flag}`", description) for flag, description in sorted(shared_options.items())]
    return [*sections, "### Shared options", format_table(["option", "meaning"], rows)]


def find_choices(annotation):
    """Return the values of a `Literal` annotation, which may be optional."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    if get_origin(annotation) in (Union, UnionType):
        members = [member for member in get_args(annotation) if member is not NoneType]
        return [choice for member in members for choice in find_choices(member)]
    return []


def find_models(annotation):
    """Return the pydantic models that occur anywhere in `annotation`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in find_models(argument)]


def format_default(field):
    """Return " (required)", " = VALUE", or "" if the key is unset or its description gives the default."""
    if field.is_required():
        return " (required)"
    is_unset = field.default in (None, "", [], {}, math.inf)
    if field.default_factory or is_unset or "Default:" in get_first_paragraph(field.description):
        return ""
    return " = " + re.sub(r"\.0\b", "", json.dumps(field.default))


def render_fields(fields):
    rows = []
    for name, field in fields.items():
        description = get_first_paragraph(field.description)
        choices = find_choices(field.annotation)
        if any(choice not in description for choice in choices):
            description = f"{format_names(choices)}. {description}"
        rows.append((f"`{field.alias or name}`{format_default(field)}", description.strip()))
    return format_table(["key", "meaning"], rows)


def get_own_fields(model, base):
    """Return the fields that `model` adds to `base`."""
    return {name: field for name, field in model.model_fields.items() if name not in base.model_fields}


def render_scenario_keys():
    """Render every top-level table of a scenario. Keys that tables share are listed once."""
    defaults_model = Scenario.model_fields["defaults"].annotation
    transport_model = find_models(Scenario.model_fields["links"].annotation)[0].__base__
    base_titles = {defaults_model: "`[defaults]`", transport_model: "the [transport keys](#transport-keys)"}
    top_level_fields, table_sections = {}, []
    for name, field in Scenario.model_fields.items():
        if not (models := find_models(field.annotation)):
            top_level_fields[name] = field
            continue
        model, base = models[0], models[0].__base__
        title = {list: f"[[{name}]]", dict: f"[{name}.NAME]"}.get(get_origin(field.annotation), f"[{name}]")
        table_sections.append(f"### `{title}`")
        if base in base_titles:
            table_sections.append(f"Also takes {base_titles[base]}.")
        table_sections.append(render_fields(get_own_fields(model, base)))
    return [
        "## Scenario keys",
        "`= VALUE` is the default. [Scenarios](scenarios.md) explains units and contacts.",
        render_fields(top_level_fields),
        *table_sections,
        "### Transport keys",
        render_fields(transport_model.model_fields),
    ]


def render_algorithm_settings():
    """Render each algorithm's settings. Those shared with an earlier algorithm are only named."""
    sections = [
        "## Algorithm settings",
        "These go in `[defaults.settings.NAME]`. A node's own `settings` override them key by key.",
    ]
    described = set()
    for name, target in (ROUTERS | CONTROLLERS).items():
        module_name, _, class_name = target.partition(":")
        fields = getattr(import_module(module_name), class_name).Settings.model_fields
        signatures = {key: (key, field.description, field.default) for key, field in fields.items()}
        repeated = [key for key in fields if signatures[key] in described]
        described.update(signatures.values())
        if fields:
            sections.append(f"### `{name}`")
        if repeated:
            sections.append(f"As above: {format_names(repeated)}.")
        if new_fields := {key: field for key, field in fields.items() if key not in repeated}:
            sections.append(render_fields(new_fields))
    (rate_settings,) = find_module_classes(rate_registry, lambda cls: issubclass(cls, BaseModel))
    return [
        *sections,
        "## Rate control settings",
        "These go in a link's `rate_settings`.",
        render_fields(rate_settings.model_fields),
    ]


def find_module_classes(module, predicate):
    """Return the classes defined in `module` that satisfy `predicate`."""
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    return [cls for cls in classes if cls.__module__ == module.__name__ and predicate(cls)]


def find_free_port(socket_type):
    with socket.socket(type=socket_type) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def scrape_node():
    """Start a node with one neighbour on loopback and return its metric families."""
    metrics_port = find_free_port(socket.SOCK_STREAM)
    scenario = f"""
        [nodes.a]
        address = "127.0.0.1"
        ltp_port = {find_free_port(socket.SOCK_DGRAM)}
        control_port = {find_free_port(socket.SOCK_DGRAM)}
        metrics_port = {metrics_port}
        [nodes.b]
        [[links]]
        from = "b"
        to = "a"
        rate = "1 Mbit/s"
        [[links]]
        from = "a"
        to = "b"
        rate = "1 Mbit/s"
        contacts = []
    """
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "pair.toml").write_text(scenario)
        command = [sys.executable, "-m", "dtnd", "node", "pair.toml", "a", "--state", "state", "--start", "0"]
        with subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True) as node:
            deadline = time.monotonic() + NODE_START_TIMEOUT_S
            try:
                while node.poll() is None and time.monotonic() < deadline:
                    try:
                        url = f"http://127.0.0.1:{metrics_port}/metrics"
                        with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
                            return list(text_string_to_metric_families(response.read().decode()))
                    except OSError:
                        time.sleep(0.05)
            finally:
                node.kill()
            raise RuntimeError(f"no metrics on port {metrics_port}; the node logged: {node.stderr.read()}")


def collect_shaper_metrics():
    """Return the shaper's metric families. A real shaper needs root, so the collector reads a mock."""
    (collector_class,) = find_module_classes(shaper_metrics, lambda cls: hasattr(cls, "collect"))
    return list(collector_class(MagicMock()).collect())


def render_metrics():
    rows = []
    for family in [*scrape_node(), *collect_shaper_metrics()]:
        if family.name.startswith("dtnd_"):
            # A family without samples has label names only in a private attribute, and none when scraped.
            labels = {label for sample in family.samples for label in sample.labels}
            labels.update(getattr(family, "_labelnames", ()))
            labels = sorted(labels.union(UNSAMPLED_LABELS.get(family.name, ())) - {"node", "le"})
            name = family.name + ("_total" if family.type == "counter" else "")
            suffix = " Histogram." if family.type == "histogram" else ""
            label_list = f"{{{','.join(labels)}}}" if labels else ""
            rows.append((f"`{name}`{label_list}", family.documentation + suffix))
    return [
        "## Metrics",
        "Labels are in braces, and every series also has `node`. Unless stated, sizes are payload bytes\n"
        "and times are scenario seconds. [Monitoring](operations.md#monitoring) lists transports' gauges.",
        format_table(["metric", "meaning"], rows),
    ]


def render_reference():
    sections = [*render_commands(), *render_scenario_keys(), *render_algorithm_settings(), *render_metrics()]
    return "\n\n".join([INTRODUCTION, *sections]) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference())
