"""The `delay-threshold` rate control: a fixed gain for each of three ranges of queueing delay."""

from dtnd.link.rate.adaptive import AdaptiveRateControl
from dtnd.link.rate.path_estimator import PathFeatures

MEDIUM_CONGESTION, HIGH_CONGESTION = 0.4, 1.0
"""The values of `PathFeatures.congestion` at which these two classes begin."""


class DelayThreshold(AdaptiveRateControl):
    def compute_gain(self, features: PathFeatures) -> float:
        if features.congestion < MEDIUM_CONGESTION:
            return 1.15
        return 1.0 if features.congestion < HIGH_CONGESTION else 0.85
