"""Plots the nine figures of Azzan and Maneh's paper on uncertainty-aware congestion control."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix, roc_curve

from dtnd.link.rate.classifier import CLASSES, QUANTILES
from dtnd.study.rate.fit import HIDDEN_LAYER_SIZES
from dtnd.study.rate.synthetic import Experiment
from dtnd.study.svg import COLOURS

_UNCERTAINTY_LABEL = "Total uncertainty"
_RATE_LABEL = "Fraction of the planned rate"


def _plot_uncertainty(axes: Axes, experiment: Experiment) -> None:
    axes.hist(experiment.prediction.uncertainty, 50, color=COLOURS[0], log=True)
    for quantile, value, colour in zip(
        QUANTILES, experiment.classifier.thresholds, COLOURS[1:], strict=False
    ):
        axes.axvline(value, color=colour, linestyle="--", label=f"q{quantile:.2f} = {value:.3f}")
    axes.set(xlabel=_UNCERTAINTY_LABEL, ylabel="Test samples")
    axes.legend()


def _plot_policy(axes: Axes, experiment: Experiment) -> None:
    for level, name in enumerate(CLASSES):
        mask = experiment.prediction.mean.argmax(1) == level
        axes.scatter(
            experiment.prediction.uncertainty[mask],
            experiment.rate_fractions[mask],
            s=40 - 17 * level,
            c=COLOURS[level],
            label=name,
            linewidths=0,
        )
    axes.set(xlabel=_UNCERTAINTY_LABEL, ylabel=_RATE_LABEL, xscale="log")
    axes.legend(title="Predicted")


def _plot_uncertainty_by_class(axes: Axes, experiment: Experiment) -> None:
    groups = [
        experiment.prediction.uncertainty[experiment.test.labels == level] for level in range(len(CLASSES))
    ]
    axes.boxplot(groups, tick_labels=CLASSES, flierprops={"markersize": 2})
    axes.set(xlabel="True congestion", ylabel=_UNCERTAINTY_LABEL)


def _plot_confusion_matrix(axes: Axes, experiment: Experiment) -> None:
    counts = confusion_matrix(experiment.test.labels, experiment.prediction.mean.argmax(1))
    axes.imshow(counts, cmap="Blues")
    for (row, column), count in np.ndenumerate(counts):
        axes.text(
            column, row, str(count), ha="center", va="center", color="white" if row == column else "black"
        )
    axes.set_xticks(range(len(CLASSES)), CLASSES)
    axes.set_yticks(range(len(CLASSES)), CLASSES)
    axes.set(xlabel="Predicted", ylabel="True")


def _plot_member_accuracy(axes: Axes, experiment: Experiment) -> None:
    names = ["-".join(map(str, sizes)) for sizes in HIDDEN_LAYER_SIZES]
    axes.bar_label(
        axes.bar(names, experiment.summary["member_validation_accuracy"], color=COLOURS[0]), fmt="{:.1%}"
    )
    axes.set(xlabel="Hidden layers", ylabel="Validation accuracy", ylim=(0, 1.1))


def _plot_roc_curves(axes: Axes, experiment: Experiment) -> None:
    for level, row in enumerate(experiment.summary["classes"]):
        false_positive_rates, true_positive_rates, _ = roc_curve(
            experiment.test.labels == level, experiment.prediction.mean[:, level]
        )
        axes.plot(
            false_positive_rates,
            true_positive_rates,
            color=COLOURS[level],
            label=f"{row['class']}, AUC {row['auc']:.3f}",
        )
    axes.set(xlabel="False positive rate", ylabel="True positive rate")
    axes.legend()


def _plot_importance(axes: Axes, experiment: Experiment) -> None:
    shares = list(experiment.summary["importance"].values())
    axes.bar_label(axes.bar(["RTT", "Queue", "SNR", "CSI error"], shares, color=COLOURS[0]), fmt="{:.0%}")
    axes.set(ylabel="Share of permutation importance")


def _plot_rate_histogram(axes: Axes, experiment: Experiment) -> None:
    axes.bar(*np.unique(experiment.rate_fractions, return_counts=True), width=0.06, color=COLOURS[0])
    axes.set(xlabel=_RATE_LABEL, ylabel="Test samples")


def _plot_first_samples(axes: Axes, experiment: Experiment) -> None:
    axes.plot(experiment.test.labels[:200], "o", color=COLOURS[5], markersize=4, label="True")
    axes.plot(experiment.prediction.mean.argmax(1)[:200], ".", color="black", markersize=2, label="Predicted")
    axes.set_yticks(range(len(CLASSES)), CLASSES)
    axes.set(xlabel="Test sample")
    axes.legend(loc=(0.02, 0.62), ncols=2)


_PLOTS = {
    "1-uncertainty": _plot_uncertainty,
    "2-policy": _plot_policy,
    "3-uncertainty-by-class": _plot_uncertainty_by_class,
    "4-confusion": _plot_confusion_matrix,
    "5-members": _plot_member_accuracy,
    "6-roc": _plot_roc_curves,
    "7-importance": _plot_importance,
    "8-rates": _plot_rate_histogram,
    "9-first-samples": _plot_first_samples,
}
"""By file stem, numbered as in the paper."""
PLOT_FILES = [f"{stem}.{suffix}" for stem in _PLOTS for suffix in ("svg", "pdf")]


def save_plots(experiment: Experiment, directory: Path) -> None:
    """Write `PLOT_FILES` to `directory`: each figure as SVG and as PDF."""
    with rc_context({"font.size": 8, "pdf.fonttype": 42, "svg.hashsalt": "dtnd"}):
        for stem, plot in _PLOTS.items():
            figure = Figure((3.5, 2.6), layout="constrained")
            plot(figure.add_subplot(), experiment)
            figure.savefig(directory / f"{stem}.svg", metadata={"Date": None})
            figure.savefig(directory / f"{stem}.pdf", metadata={"CreationDate": None})
