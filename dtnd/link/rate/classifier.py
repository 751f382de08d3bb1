"""An ensemble of small neural networks that classifies congestion and estimates its own uncertainty."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, Field, GetPydanticSchema, ValidationError

from dtnd.errors import UserError

Floats = NDArray[np.float64]

CLASSES = "Low", "Medium", "High"
QUANTILES = 0.5, 0.75, 0.9
WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
_MAX_FILE_BYTES = 4_000_000


def _validate_as(list_type: Any) -> GetPydanticSchema:
    """Return an annotation that validates an array field as `list_type`, and then converts it."""
    return GetPydanticSchema(lambda _, handler: handler(Annotated[list_type, AfterValidator(np.array)]))


_Positive = Annotated[float, Field(gt=0)]
_Vector = Annotated[Floats, _validate_as(list[float])]
_Matrix = Annotated[Floats, _validate_as(list[list[float]])]


class Prediction(NamedTuple):
    """The ensemble's output, with one row per input row."""

    members: Floats
    """The class probabilities, indexed by network, row and class."""
    mean: Floats
    entropy: Floats
    epistemic: Floats
    """The variance between the networks, summed over the classes."""
    uncertainty: Floats
    """The paper's u_total, from 0 to 1."""


class Classifier(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Multilayer perceptrons with ReLU activation. The fields are the keys of a weights file."""

    format: Literal[1]
    inputs: tuple[str, ...]
    mean: _Vector
    scale: Annotated[Floats, _validate_as(list[_Positive])]
    """Inputs are standardised with `mean` and `scale`."""
    largest: tuple[_Positive, _Positive]
    """The maximum entropy and epistemic variance in the validation data, which normalise those two."""
    thresholds: tuple[float, float, float]
    """The `QUANTILES` of the total uncertainty in the validation data."""
    members: Annotated[list[list[tuple[_Matrix, _Vector]]], Field(min_length=1)]
    """The weights and the bias of each layer of each network."""

    def predict(self, rows: Floats | Sequence[Sequence[float]]) -> Prediction:
        standardised, logits = (np.asarray(rows) - self.mean) / self.scale, []
        for *hidden_layers, (output_weights, output_bias) in self.members:
            activations = standardised
            for weights, bias in hidden_layers:
                activations = np.maximum(activations @ weights + bias, 0)
            logits.append(activations @ output_weights + output_bias)
        members = np.array(logits)
        members = np.exp(members - members.max(2, keepdims=True))
        members /= members.sum(2, keepdims=True)
        mean = members.sum(0) / len(members)
        entropy = -(mean * np.log(mean + 1e-12)).sum(1)
        epistemic = ((members - mean) ** 2).sum((0, 2)) / len(members)
        normalised = np.minimum([entropy / self.largest[0], epistemic / self.largest[1]], 1)
        uncertainty = 0.6 * normalised[0] + 0.4 * normalised[1]
        return Prediction(members, mean, entropy, epistemic, uncertainty)

    def to_json(self) -> str:
        """Return the text of a weights file, with one line per key."""
        encoder = json.JSONEncoder(separators=(",", ":"), default=np.ndarray.tolist)
        return "{\n" + ",\n".join(f'"{key}": {encoder.encode(value)}' for key, value in self) + "\n}\n"


@cache
def load_classifier(path: Path, input_names: tuple[str, ...]) -> Classifier:
    """Read a weights file. Raise UserError if it is unreadable, invalid or not for `input_names`."""
    remedy = "create one with 'dtnd train'"
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise ValueError(f"its size exceeds {_MAX_FILE_BYTES} bytes")
        classifier = Classifier.model_validate_json(text)
        shape = classifier.predict(np.zeros((1, len(classifier.inputs)))).mean.shape
        if shape != (1, len(CLASSES)):
            raise ValueError(f"the networks have {shape[-1]} outputs, expected {len(CLASSES)}")
    except OSError as error:
        raise UserError(f"{path}: cannot read the weights file: {error.strerror}; {remedy}") from None
    except ValueError as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise UserError(f"{path}: invalid weights file: {cause}; {remedy}") from None
    if classifier.inputs != input_names:
        raise UserError(
            f"{path}: the weights file is for another rate control: expected the inputs "
            f"{', '.join(input_names)}; {remedy}"
        )
    return classifier
