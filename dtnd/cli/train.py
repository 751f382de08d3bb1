"""`dtnd train`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from dtnd.cli import console, options
from dtnd.errors import UserError
from dtnd.study.formatting import Table

DEFAULT_LINK_COUNT = 160


def _build_tables(summary: dict[str, Any]) -> list[Table]:
    """Return tables of the test accuracy, and of any per-class and closed-loop metrics."""
    tables = [
        Table(
            ["Model", "Test accuracy"],
            [[model, f"{accuracy:.1%}"] for model, accuracy in summary["accuracy"].items()],
        )
    ]
    if classes := summary.get("classes"):
        keys = "precision", "recall", "f1", "auc"
        rows = [[row["class"], *(f"{row[key]:.3f}" for key in keys), str(row["support"])] for row in classes]
        means = (f"{sum(row[key] for row in classes) / len(classes):.3f}" for key in keys)
        rows.append(["Avg/Total", *means, str(sum(row["support"] for row in classes))])
        tables.append(Table(["Class", "Precision", "Recall", "F1", "AUC", "Support"], rows))
    for kind, senders in summary.get("closed_loop", {}).items():
        rows = [
            [
                *(row["sender"], f"{row['utilisation']:.1%}", f"{row['drops']:.2%}"),
                f"{row['queue_delay_s'] * 1000:.0f} ms",
                f"{row['score_gain'] * 100:+.1f} ± {row['score_gain_error'] * 100:.1f}",
            ]
            for row in senders
        ]
        tables.append(Table([f"On {kind} links", "Utilisation", "Drops", "Queue delay", "Score gain"], rows))
    return tables


def train_model(
    model: Annotated[
        Literal["ensemble", "ensemble-paper"],
        typer.Argument(help="Rate controller whose classifier is trained."),
    ],
    seed: Annotated[int, typer.Option(min=0, max=2**28, help="Random seed.")] = 1,
    traces: Annotated[
        list[Path] | None,
        typer.Option("--trace", help="Recorded link trace, or a directory of traces. Repeatable."),
    ] = None,
    links: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=10_000,
            help=f"Number of simulated training links. Default: {DEFAULT_LINK_COUNT}, or 0 with --trace.",
        ),
    ] = None,
    evaluate: Annotated[
        int,
        typer.Option(
            min=0,
            max=10_000,
            help="Number of familiar and of unfamiliar simulated links for closed-loop evaluation.",
        ),
    ] = 0,
    output_directory: options.ResultsDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Train and evaluate a rate controller's classifier. The defaults reproduce the shipped weights."""
    from dtnd.outputs import open_output_directory, prepare_directory
    from dtnd.study.extras import require_extra

    require_extra("study", "training")
    if model == "ensemble-paper" and (traces or links is not None or evaluate):
        raise UserError(
            "ensemble-paper trains on its synthetic data set; omit --trace, --links and --evaluate"
        )
    if evaluate == 1:
        raise UserError("--evaluate is 1, expected 2 or more: one link gives no standard error")
    output_directory = output_directory or Path("results", model)
    weights_path = output_directory / f"{model}.json"
    file_names = [weights_path.name, "summary.json"]
    if model == "ensemble-paper":
        from dtnd.study.rate import plots, synthetic

        file_names += plots.PLOT_FILES
        prepare_directory(output_directory, file_names)
        experiment = synthetic.run_experiment(seed)
        classifier, summary = experiment.classifier, experiment.summary
    else:
        from dtnd.study.rate import traces as training

        prepare_directory(output_directory, file_names)
        trace_files = [
            file
            for path in traces or ()
            for file in (sorted(path.glob("*.csv")) if path.is_dir() else [path])
        ]
        links = (0 if traces else DEFAULT_LINK_COUNT) if links is None else links
        classifier, summary = training.train_classifier(seed, links, trace_files, console.print_diagnostic)
        if evaluate:
            console.print_diagnostic(f"evaluating on {2 * evaluate} new simulated links")
            summary["closed_loop"] = training.evaluate_classifier(classifier, seed, evaluate)
    with open_output_directory(output_directory, file_names) as directory:
        if model == "ensemble-paper":
            plots.save_plots(experiment, directory)
        (directory / weights_path.name).write_text(classifier.to_json())
        (directory / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    console.print_result(
        as_json,
        summary | {"weights": str(weights_path)},
        *map(console.format_table, _build_tables(summary)),
        f"The weights are in {weights_path}; set a link's rate_settings.weights to that path.",
    )
