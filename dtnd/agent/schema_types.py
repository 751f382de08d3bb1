"""The bounded number types from which algorithms build the schemas of their marks and messages."""

from typing import Annotated

from pydantic import Field

Unsigned = Annotated[int, Field(ge=0, lt=1 << 64)]
Signed = Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)]
SmallCount = Annotated[int, Field(ge=0, le=4096)]
Priority = Annotated[int, Field(ge=0, le=2)]
NonNegative = Annotated[float, Field(ge=0, le=1e18)]
Finite = Annotated[float, Field(ge=-1e18, le=1e18)]
FiniteOrInfinity = Annotated[float, Field(ge=-1e18)]
Probability = Annotated[float, Field(ge=0, le=1.000001)]
"""The upper bound allows for rounding."""
