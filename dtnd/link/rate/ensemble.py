"""The `ensemble` rate control: a classifier predicts the congestion that data sent now will meet."""

from dtnd.link.rate.adaptive import AdaptiveRateControl
from dtnd.link.rate.classifier import Classifier
from dtnd.link.rate.path_estimator import PathFeatures

DEFAULT_CAUTION = 0.5


class Ensemble(AdaptiveRateControl):
    def __init__(self, speed: float, classifier: Classifier, caution: float) -> None:
        """`caution` is the fraction by which the highest uncertainty reduces the part of the gain above 1."""
        super().__init__(speed)
        self._classifier = classifier
        self._caution = caution
        self._uncertainty = 0.0

    def compute_gain(self, features: PathFeatures) -> float:
        """Return the mean of the gains 1.5, 1 and 0.8, weighted by class probability, less the caution."""
        prediction = self._classifier.predict([features])
        low, medium, high = map(float, prediction.mean[0])
        gain = 1.5 * low + medium + 0.8 * high
        self._uncertainty = float(prediction.uncertainty[0])
        q50, _, q90 = self._classifier.thresholds
        scaled_uncertainty = min(1.0, max(0.0, self._uncertainty - q50) / max(q90 - q50, 1e-6))
        return gain - self._caution * scaled_uncertainty * max(0.0, gain - 1)

    def get_metrics(self) -> dict[str, float]:
        return super().get_metrics() | {"uncertainty": self._uncertainty}
