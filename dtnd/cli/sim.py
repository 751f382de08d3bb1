"""`dtnd sim`."""

from dtnd.cli import console, options, results


def simulate_scenario(
    scenario: options.Scenario,
    seed: options.Seed = None,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
    output_directory: options.OutputDirectory = None,
    learners: options.Learners = None,
) -> None:
    """Simulate a scenario in virtual time. The same seed gives the same result."""
    from dtnd.sim.simulator import simulate
    from dtnd.study.results import summarise_run

    network = options.load_network(scenario, assignments, seed=seed)
    learned_state = results.prepare_run(network, "sim", learners, output_directory)
    with console.show_progress(network.name, network.duration) as on_progress:
        records = simulate(network, learned_state, on_progress)
    results.present_summary(network, records, summarise_run(network, records), as_json, output_directory)
