"""The schemas accept every mark and message of the built-in algorithms, and reject malformed ones."""

import ast
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from random import Random
from typing import Any

import pytest
from pydantic import TypeAdapter

import dtnd
from dtnd import simulate
from dtnd.agent import hearsay, registry
from dtnd.agent.admission import BundleAdmission
from dtnd.agent.agent import Agent
from dtnd.agent.algorithm import Algorithm
from dtnd.agent.congestion.controller import Controller
from dtnd.agent.congestion.smart.controller import STATE_SCHEMAS
from dtnd.agent.control_protocol import ControlProtocol
from dtnd.agent.routing.prophet import Prophet
from dtnd.errors import DecodeError
from dtnd.scenario.load import load
from dtnd.wire.messages import Availability, State
from dtnd.wire.packing import pack, unpack

PAIRS = [(router, "smart") for router in registry.ROUTERS]
PAIRS += [("epidemic", controller) for controller in registry.CONTROLLERS if controller != "smart"]
BUILT_IN_TARGETS = registry.ROUTERS | registry.CONTROLLERS
MARK_NAMES = {"unfinished"}.union(*(registry.import_class(t).mark_schemas for t in BUILT_IN_TARGETS.values()))


@pytest.mark.parametrize(("router", "controller"), PAIRS)
def test_the_messages_and_marks_of_a_simulation_are_valid(monkeypatch, router, controller):
    marks, state_senders = TypeAdapter(hearsay.Marks), set()
    receive_messages, receive_bundles = ControlProtocol.receive_messages, BundleAdmission.receive_bundles

    def validate_messages(control, number, messages, now):
        for message in (messages := list(messages)):
            if type(message) is State:
                body = unpack(pack(message.body))
                hearsay.validate_state(message.algorithm, body)
                assert hearsay.filter_unknown_nodes(message.algorithm, body, network.names) == body
                state_senders.add(message.algorithm)
                assert message.algorithm != "smart" or body[0] in STATE_SCHEMAS
            elif type(message) is Availability:
                hearsay.validate_detail(unpack(pack(message.detail)))
        receive_messages(control, number, messages, now)

    def validate_marks(admission, number, copies, now):
        assert copies[0].note.marks.keys() <= MARK_NAMES
        marks.validate_python(unpack(pack(copies[0].note.marks)), strict=True)
        return receive_bundles(admission, number, copies, now)

    monkeypatch.setattr(ControlProtocol, "receive_messages", validate_messages)
    monkeypatch.setattr(BundleAdmission, "receive_bundles", validate_marks)
    scenario = "shortened-contacts" if router == "cgr" else "terrestrial"
    overrides = {"defaults.router": router, "defaults.congestion": controller, "defaults.buffer": "300 kB"}
    network = load(scenario, overrides | {"duration": 6000 if router == "cgr" else 400})
    assert simulate(network).relayed
    assert all(hearsay.STATES[name] is not Any for name in state_senders)


def iterate_syntax_nodes(pattern):
    """Yield each AST node in the package's matching files, with a function that evaluates a name there."""
    package = Path(dtnd.__file__).parent
    for path in package.glob(pattern):
        source = path.read_text()
        if "mark" in source or "tell(" in source:
            module = import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))

            def evaluate_name(node, module=module):
                return getattr(module, node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)

            yield from ((node, evaluate_name) for node in ast.walk(ast.parse(source)))


def test_every_mark_in_the_source_has_a_schema():
    names = set()
    for node, evaluate_name in (
        item for package in ("agent", "application") for item in iterate_syntax_nodes(f"{package}/**/*.py")
    ):
        match node:
            case ast.Call(func=ast.Attribute(attr="marked"), keywords=keywords):
                for keyword in keywords:
                    names.update([keyword.arg] if keyword.arg else map(evaluate_name, keyword.value.keys))
            case ast.Call(
                func=ast.Attribute(ast.Attribute(attr="marks"), "get"), args=[key, *_]
            ) | ast.Subscript(ast.Attribute(attr="marks"), key):
                names.add(evaluate_name(key))
    assert names == MARK_NAMES
    assert all(hearsay.MARKS[name] is not Any for name in names)


def test_every_kind_of_smart_state_in_the_source_has_a_schema():
    kinds = set()
    for node, evaluate_name in iterate_syntax_nodes("agent/congestion/smart/*.py"):
        match node:
            case ast.Call(func=ast.Attribute(attr="tell"), args=[_, body]):
                kinds.add(evaluate_name(body.elts[0]))
    assert kinds == STATE_SCHEMAS.keys()


@pytest.mark.parametrize(("name", "target"), BUILT_IN_TARGETS.items())
def test_every_algorithm_that_reads_state_or_advertises_detail_has_a_schema(name, target):
    algorithm = registry.import_class(target)
    assert (algorithm.on_state is not Algorithm.on_state) == (hearsay.STATES[name] is not Any)
    assert (
        getattr(algorithm, "get_advertisement_detail", Controller.get_advertisement_detail)
        is not Controller.get_advertisement_detail
    ) == (name == "smart")


@pytest.mark.parametrize("name", sorted(MARK_NAMES))
@pytest.mark.parametrize("value", [{"a": 1}, "text", None, float("nan"), ((None,),)])
def test_a_mark_of_the_wrong_type_is_rejected(name, value):
    with pytest.raises(ValueError, match=f"the mark '{name}'"):
        TypeAdapter(hearsay.Marks).validate_python({name: value}, strict=True)


def test_prophet_columns_must_have_equal_lengths():
    with pytest.raises(DecodeError, match="2 nodes but 1 predictabilities"):
        hearsay.validate_state("prophet", (0.0, 0.0, 0, 1, (1, 2), (0.5,)))


def test_a_subclass_has_its_base_schema_unless_it_overrides_on_state():
    class Inheriting(Prophet): ...

    class Overriding(Prophet):
        def on_state(self, neighbour, body, now): ...

    agent = Agent(load("earth-mars"), "base", Random(1))
    algorithms = [cls(agent.view, cls.__name__, cls.Settings()) for cls in (Inheriting, Overriding)]
    assert [hearsay.get_schema_name(a.name, algorithms) for a in algorithms] == ["prophet", "Overriding"]


def test_a_plug_in_schema_is_enforced_and_overrides_a_built_in_one(monkeypatch):
    monkeypatch.setattr(hearsay, "MARKS", type(hearsay.MARKS)())
    monkeypatch.setattr(hearsay, "STATES", type(hearsay.STATES)())
    marks = TypeAdapter(hearsay.Marks)
    marks.validate_python({"colour": 1})
    hearsay.validate_state("PlugIn", 1)
    hearsay.MARKS["colour"] = hearsay.MARKS["copies"] = hearsay.STATES["PlugIn"] = str
    marks.validate_python({"colour": "red", "copies": "two"})
    with pytest.raises(DecodeError, match="PlugIn's state"):
        hearsay.validate_state("PlugIn", 1)
    with pytest.raises(ValueError, match="the mark 'colour'"):
        marks.validate_python({"colour": 1})


LAZY_IMPORT_SCRIPT = """
import sys
import dtnd.daemon.server
from dtnd.agent import hearsay, registry

def print_imported_algorithms():
    targets = registry.ROUTERS | registry.CONTROLLERS
    print(*(name for name, target in targets.items() if target.partition(":")[0] in sys.modules))

print_imported_algorithms()
registry.import_class(registry.CONTROLLERS["sr"])
print(hearsay.MARKS["lender"] is hearsay.Unsigned)
print_imported_algorithms()
print(hearsay.MARKS["copies"] is hearsay.Unsigned)
"""


def test_an_algorithm_is_imported_only_if_it_is_configured_or_its_schema_is_needed():
    output = subprocess.check_output([sys.executable, "-c", LAZY_IMPORT_SCRIPT], text=True)
    assert output.splitlines() == ["", "True", "none sr", "True"]  # `sr` subclasses `none`.
