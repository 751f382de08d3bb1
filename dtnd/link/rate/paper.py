"""The `ensemble-paper` rate control: Azzan and Maneh's policy for a fraction of the planned rate."""

from collections.abc import Callable

from dtnd.link.model import MAX_DATAGRAM_BYTES
from dtnd.link.rate.classifier import Classifier
from dtnd.link.rate.control import RateControl, Round
from dtnd.link.rate.path_estimator import HOST_DELAY_S, MIN_ROUND_BYTES, PathEstimator
from dtnd.scenario.plan import Window

INPUT_NAMES = "rtt_ms", "queue_packets", "snr_db", "csi_error"
CLASS_MEANS = (45.0, 15.0, 24.0, 0.10), (85.0, 40.0, 18.0, 0.20), (125.0, 65.0, 12.0, 0.30)
"""The mean inputs of the synthetic data set, for low, medium and high congestion."""
_IDLE_RTT_MS = 20.0


def get_rate_fraction(level: int, uncertainty: float, thresholds: tuple[float, float, float]) -> float:
    """Return the paper's r(x) (section II.E). `level` is the index of the predicted congestion class."""
    q50, q75, q90 = thresholds
    if uncertainty > q90:
        return 0.3
    if uncertainty > q75:
        return 0.5
    if uncertainty > q50:
        return 0.7
    return (1.0, 0.6, 0.3)[level]


class PaperEnsemble(RateControl):
    def __init__(
        self,
        speed: float,
        classifier: Classifier,
        get_radio_state: Callable[[float], tuple[float, float] | None],
    ) -> None:
        """`get_radio_state(time)` returns the SNR in dB and the channel quality from 0 to 1, or None."""
        super().__init__(speed)
        self._classifier, self._get_radio_state = classifier, get_radio_state
        self._path = PathEstimator(speed)
        self._window = Window(0, 0)
        self._rate_fraction = 1.0
        self._uncertainty = 0.0

    def get_rate(self, window: Window) -> float:
        return self._rate_fraction * window.rate

    def on_contact(self, window: Window) -> None:
        if window.delay != self._window.delay:
            self._path = PathEstimator(self.speed)
        self._window = window
        interval = max(window.delay / 8, HOST_DELAY_S * self.speed)
        self.round_bytes = max(MIN_ROUND_BYTES, window.rate / 8 * interval)

    def on_round(self, sample: Round) -> None:
        path, classifier = self._path, self._classifier
        if path.update_estimates(sample, self.get_rate(self._window) / 8, was_below_capacity=True) is None:
            return
        radio_state = self._get_radio_state(sample.report_time)
        radio_inputs = (radio_state[0], 1 - radio_state[1]) if radio_state else CLASS_MEANS[0][2:]
        # With the raw RTT, the model would classify every long link as congested.
        rtt_ms = _IDLE_RTT_MS + 1000 * path.queue_delay / self.speed
        prediction = classifier.predict(
            [(rtt_ms, path.queue_delay * path.delivery_rate / MAX_DATAGRAM_BYTES, *radio_inputs)]
        )
        self._uncertainty = float(prediction.uncertainty[0])
        self._rate_fraction = get_rate_fraction(
            int(prediction.mean.argmax()), self._uncertainty, classifier.thresholds
        )

    def get_metrics(self) -> dict[str, float]:
        return {"rate_share": self._rate_fraction, "uncertainty": self._uncertainty}
