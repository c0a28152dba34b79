"""Type aliases that all layers share."""

from typing import Any

type PyTree = Any
