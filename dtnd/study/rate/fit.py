"""Trains an ensemble of networks with different architectures, and calibrates its uncertainty thresholds."""

import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from dtnd.link.rate.classifier import CLASSES, QUANTILES, Classifier, Floats

HIDDEN_LAYER_SIZES = (32,), (16, 16), (32, 16), (24, 12, 8), (48,)
"""One entry per ensemble member."""
_DECIMAL_DIGITS = 4


class Samples(NamedTuple):
    rows: Floats
    labels: NDArray[np.int64]


def fit_ensemble(
    input_names: tuple[str, ...], training: Samples, validation: Samples, seed: int, epoch_count: int
) -> Classifier:
    """Return an ensemble trained on `training`, with its uncertainty calibrated on `validation`."""
    mean = training.rows.mean(0).round(_DECIMAL_DIGITS)
    scale = np.maximum(training.rows.std(0), 0.01).round(_DECIMAL_DIGITS)
    members = []
    for index, layer_sizes in enumerate(HIDDEN_LAYER_SIZES):
        network = MLPClassifier(
            layer_sizes,
            learning_rate_init=0.003,
            batch_size=256,
            max_iter=epoch_count,
            random_state=seed * 10 + index,
        )
        # One thread fixes the order of floating-point sums, so that a seed gives the same weights.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), threadpool_limits(1):
            network.fit((training.rows - mean) / scale, training.labels)
        layers = zip(network.coefs_, network.intercepts_, strict=True)
        members.append(
            [(weights.round(_DECIMAL_DIGITS), bias.round(_DECIMAL_DIGITS)) for weights, bias in layers]
        )
    classifier = Classifier(
        format=1,
        inputs=input_names,
        mean=mean,
        scale=scale,
        largest=(1, 1),
        thresholds=(1, 1, 1),
        members=members,
    )
    prediction = classifier.predict(validation.rows)
    largest = tuple(
        max(1e-6, round(float(values.max()), 6)) for values in (prediction.entropy, prediction.epistemic)
    )
    classifier = classifier.model_copy(update={"largest": largest})
    thresholds = np.quantile(classifier.predict(validation.rows).uncertainty, QUANTILES).round(6)
    return classifier.model_copy(update={"thresholds": tuple(thresholds.tolist())})


def compute_accuracies(classifier: Classifier, training: Samples, test: Samples) -> dict[str, float]:
    """Return the accuracy on `test` of the ensemble and of three simpler classifiers, by name."""
    prediction = classifier.predict(test.rows)
    votes = prediction.members.argmax(2)
    linear = LogisticRegression(max_iter=1000)
    linear.fit((training.rows - classifier.mean) / classifier.scale, training.labels)
    predicted_labels = {
        "ensemble": prediction.mean.argmax(1),
        "single model": votes[0],
        "majority vote": np.eye(len(CLASSES))[votes].sum(0).argmax(1),
        "logistic regression": linear.predict((test.rows - classifier.mean) / classifier.scale),
    }
    return {name: float(np.mean(labels == test.labels)) for name, labels in predicted_labels.items()}
