"""`dtnd bound`."""

from dataclasses import asdict

from dtnd.cli import console, options


def print_bound(
    scenario: options.Scenario,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Compute an upper bound on what any router and congestion controller can deliver."""
    from dtnd.scenario.units import format_bytes
    from dtnd.study.bound import compute_bound
    from dtnd.study.formatting import BOUND_METHOD_LABELS

    network = options.load_network(scenario, assignments, seed=seed)
    console.print_warnings(network.warnings)
    result, seed = compute_bound(network), network.scenario.seed
    console.print_result(
        as_json,
        asdict(result) | {"scenario": network.name, "seed": seed, "warnings": network.warnings},
        f"{network.name}, seed {seed}: no run can deliver more than",
        f"  {result.bundles:,} bundles, of {result.offered:,} offered",
        f"  {result.bytes:,} bytes ({format_bytes(result.bytes)}), "
        f"of {format_bytes(result.offered_bytes)} offered",
        f"Method: {BOUND_METHOD_LABELS[result.method]}.",
    )
