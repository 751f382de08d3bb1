"""Selects and constructs a link's rate control by name. NumPy is imported only for the ensembles."""

import math
from collections.abc import Callable
from pathlib import Path

from dtnd.errors import format_suggestion
from dtnd.link.rate.control import RateControl
from dtnd.link.rate.path_estimator import PathFeatures
from dtnd.link.rate.threshold import DelayThreshold
from dtnd.scenario.model import Share, Table
from dtnd.scenario.network import Network
from dtnd.scenario.plan import Pair
from dtnd.scenario.validation import validate_table


class Settings(Table):
    """The keys of a link's `rate_settings`. Each rate control accepts a subset."""

    trace: str | None = None
    """A directory in which the sender records path features, as training data.
    For `ensemble` and `delay-threshold`."""
    weights: str | None = None
    """A weights file that `dtnd train` wrote, relative to the node's working directory.
    For `ensemble` and `ensemble-paper`."""
    caution: Share | None = None
    """The fraction by which the highest model uncertainty reduces the gain above 1. Default: 0.5."""


SETTING_KEYS = {
    "planned": set[str](),
    "delay-threshold": {"trace"},
    "ensemble": {"trace", "weights", "caution"},
    "ensemble-paper": {"weights"},
}


def select_rate_control(network: Network, pair: Pair) -> tuple[str, Settings]:
    """Return the name and settings of the rate control of `pair`. Raise UserError if invalid for the link."""
    config = network.transport_settings[pair]
    link = f"the link from {network.names[pair[0]]} to {network.names[pair[1]]}"
    key = f"{link}: rate_control"
    lacks_planned_rate = any(window.rate == math.inf for window in network.planned[pair].windows)
    name = config.rate_control or ("delay-threshold" if lacks_planned_rate else "planned")
    if name not in SETTING_KEYS:
        raise network.build_config_error(key, f"'{name}' is unknown; {format_suggestion(name, SETTING_KEYS)}")
    if config.rate_control and not config.supports_rate_control:
        raise network.build_config_error(key, 'only LTP has one; remove it, or use transport = "ltp"')
    if name != "planned" and config.rate_control and not config.acknowledge:
        raise network.build_config_error(key, f"'{name}' needs reports; remove 'acknowledge = false'")
    if lacks_planned_rate and name in ("planned", "ensemble-paper"):
        raise network.build_config_error(
            key, f"'{name}' needs a planned rate; set the link's rate, or use \"ensemble\""
        )
    settings = validate_table(Settings, config.rate_settings, f"{network.name}: {link}: rate_settings.")
    if unsupported_keys := sorted(settings.model_fields_set - SETTING_KEYS[name]):
        raise network.build_config_error(
            f"{link}: rate_settings.{unsupported_keys[0]}",
            f"'{name}' has no such setting; remove it, or set rate_control",
        )
    return name, settings


def validate_rate_controls(network: Network) -> None:
    """Raise UserError if any link has an invalid rate control, setting or weights file."""
    for pair, config in network.transport_settings.items():
        if config.rate_control or config.rate_settings:
            name, settings = select_rate_control(network, pair)
            if settings.weights:
                create_rate_control(name, settings, 1)


def create_rate_control(
    name: str,
    settings: Settings,
    speed: float,
    get_radio_state: Callable[[float], tuple[float, float] | None] = lambda _: None,
) -> RateControl:
    """Return a new rate control. Only `ensemble-paper` uses `get_radio_state`: see `PaperEnsemble`."""
    if name == "planned":
        return RateControl(speed)
    if name == "delay-threshold":
        return DelayThreshold(speed)
    from dtnd.link.rate import classifier, ensemble, paper

    path = Path(settings.weights) if settings.weights else classifier.WEIGHTS_DIRECTORY / f"{name}.json"
    if name == "ensemble":
        caution = ensemble.DEFAULT_CAUTION if settings.caution is None else settings.caution
        return ensemble.Ensemble(speed, classifier.load_classifier(path, PathFeatures._fields), caution)
    return paper.PaperEnsemble(speed, classifier.load_classifier(path, paper.INPUT_NAMES), get_radio_state)
