"""The module import graph of dtnd is acyclic, including `TYPE_CHECKING` and function-level imports.

import-linter's `acyclic_siblings` contract ignores a cycle between a package's `__init__` and its modules.
"""

import grimp


def find_import_cycles(graph):
    """Return a shortest cycle through each module that is on one. A package node is its `__init__`."""
    cycles = {}
    for module in sorted(graph.modules):
        importers = graph.find_downstream_modules(module)
        imports = graph.find_modules_directly_imported_by(module)
        if chains := [graph.find_shortest_chain(imported, module) for imported in imports & importers]:
            cycle = min(sorted(chains), key=len)
            cycles.setdefault(frozenset(cycle), " -> ".join([module, *cycle]))
    return list(cycles.values())


def test_no_module_is_on_an_import_cycle():
    cycles = find_import_cycles(grimp.build_graph("dtnd", cache_dir=None))
    assert not cycles, "\n".join(cycles)


def test_deferred_type_checking_and_package_imports_form_a_cycle(tmp_path, monkeypatch):
    package = tmp_path / "cyclic"
    package.mkdir()
    (package / "__init__.py").write_text("from cyclic.a import load_b\nVALUE = 1")
    (package / "a.py").write_text("def load_b():\n    from cyclic import b")
    (package / "b.py").write_text("if TYPE_CHECKING:\n    from cyclic import VALUE")
    monkeypatch.syspath_prepend(tmp_path)
    cycles = find_import_cycles(grimp.build_graph("cyclic", cache_dir=None))
    assert cycles == ["cyclic -> cyclic.a -> cyclic.b -> cyclic"]
