"""A quick seeded run of every fuzz target."""

from random import Random

import pytest

from tests.fuzz.targets import load_targets

TARGETS = load_targets()
MUTATION_COUNTS = {"bundle": 1000, "ltp": 1000, "control": 1000, "tcpcl": 300, "plans": 100}


def mutate_input(data, generator):
    """Return `data` after up to eight random insertions, deletions or replacements."""
    for _ in range(generator.choice([1, 1, 2, 8])):
        offset = generator.randrange(len(data) + 1)
        data = (
            data[:offset]
            + generator.randbytes(generator.choice([0, 1, 1, 1, 4]))
            + data[offset + generator.choice([0, 1, 1, 1]) :]
        )
    return data


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_inputs_raise_nothing(name):
    (target, build_seeds), generator = TARGETS[name], Random(name)
    inputs = build_seeds()
    for data in inputs + [
        mutate_input(generator.choice(inputs), generator) for _ in range(MUTATION_COUNTS.get(name, 0))
    ]:
        target(data)
