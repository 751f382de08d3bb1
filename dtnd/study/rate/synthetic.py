"""The paper's experiment: a congestion classifier, trained and tested on a synthetic data set.

The paper does not specify its generator. Here each input is the sum of its class mean, a slow sine wave,
Gaussian variation of the true state within the class, and Gaussian measurement noise.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score

from dtnd.link.rate.classifier import CLASSES, Classifier, Floats, Prediction
from dtnd.link.rate.paper import CLASS_MEANS, INPUT_NAMES, get_rate_fraction
from dtnd.study.rate.fit import Samples, compute_accuracies, fit_ensemble

_SAMPLES_PER_CLASS = 4000
_STATE_STD = np.array([14.0, 9.5, 2.7, 0.055])
_NOISE_STD = np.array([6.0, 4.0, 1.2, 0.025])
_WAVE_AMPLITUDE = np.array([5.0, 3.0, 1.0, 0.01])
_WAVE_PERIOD_SAMPLES = 500
_EPOCH_COUNT = 40


@dataclass(frozen=True)
class Experiment:
    """The trained classifier and its results on the test set. `summary` is written to summary.json."""

    classifier: Classifier
    test: Samples
    prediction: Prediction
    rate_fractions: Floats
    summary: dict[str, Any]


def generate_data_sets(random: np.random.Generator) -> tuple[Samples, Samples, Samples]:
    """Return class-balanced training, validation and test sets, split 70/15/15 before augmentation."""
    labels = np.tile(np.arange(len(CLASSES)), _SAMPLES_PER_CLASS)
    phases = (
        2 * np.pi * (np.arange(len(labels))[:, None] / _WAVE_PERIOD_SAMPLES + random.random(len(INPUT_NAMES)))
    )
    state = random.normal(np.array(CLASS_MEANS)[labels] + _WAVE_AMPLITUDE * np.sin(phases), _STATE_STD)
    rows = np.clip(random.normal(state, _NOISE_STD), [0, 0, -np.inf, 0], [np.inf, np.inf, np.inf, 1])
    order = (random.permutation(_SAMPLES_PER_CLASS)[:, None] * len(CLASSES) + np.arange(len(CLASSES))).ravel()
    split_indices = [len(order) * 70 // 100, len(order) * 85 // 100]
    parts = map(random.permutation, np.split(order, split_indices))
    training, validation, test = (Samples(rows[part], labels[part]) for part in parts)
    # Only the training data is augmented: a noisy copy of a test sample would leak it into training.
    noisy_copies = random.normal(training.rows, _NOISE_STD / 2)
    return (
        Samples(np.concatenate([training.rows, noisy_copies]), np.tile(training.labels, 2)),
        validation,
        test,
    )


def _compute_importance(
    classifier: Classifier, test: Samples, random: np.random.Generator
) -> dict[str, float]:
    """Return each input's permutation importance, normalised to a sum of 1."""

    def measure_accuracy(shuffled_column: int | None) -> float:
        rows = test.rows.copy()
        if shuffled_column is not None:
            random.shuffle(rows[:, shuffled_column])
        return float(np.mean(classifier.predict(rows).mean.argmax(1) == test.labels))

    accuracy_drops = measure_accuracy(None) - np.array(
        [[measure_accuracy(index) for _ in range(5)] for index in range(len(INPUT_NAMES))]
    ).mean(1)
    return dict(zip(INPUT_NAMES, (accuracy_drops / accuracy_drops.sum()).tolist(), strict=True))


def run_experiment(seed: int) -> Experiment:
    """Generate the data set from `seed`, then train and evaluate the `ensemble-paper` classifier."""
    random = np.random.default_rng(seed)
    training, validation, test = generate_data_sets(random)
    classifier = fit_ensemble(INPUT_NAMES, training, validation, seed, _EPOCH_COUNT)
    prediction = classifier.predict(test.rows)
    uncertainty, predicted_labels = prediction.uncertainty, prediction.mean.argmax(1)
    rate_fractions = np.array(
        [
            get_rate_fraction(level, value, classifier.thresholds)
            for level, value in zip(predicted_labels, uncertainty, strict=True)
        ]
    )
    precision, recall, f1, support = precision_recall_fscore_support(test.labels, predicted_labels)
    is_member_correct = classifier.predict(validation.rows).members.argmax(2) == validation.labels
    summary = {
        "accuracy": compute_accuracies(classifier, training, test),
        "classes": [
            {"class": name, "precision": precision[index], "recall": recall[index], "f1": f1[index]}
            | {
                "support": int(support[index]),
                "auc": roc_auc_score(test.labels == index, prediction.mean[:, index]),
            }
            for index, name in enumerate(CLASSES)
        ],
        "member_validation_accuracy": is_member_correct.mean(1).tolist(),
        "thresholds": classifier.thresholds,
        "mean_rate": float(rate_fractions.mean()),
        "error_auc": roc_auc_score(predicted_labels != test.labels, uncertainty),
        "importance": _compute_importance(classifier, test, random),
    }
    return Experiment(classifier, test, prediction, rate_fractions, summary)
