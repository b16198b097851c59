"""The one parser for numbers in text files."""

import math
from decimal import Decimal


def parse_float(text: str) -> float | None:
    """Return the finite number in `text`, or None. A decimal comma and U+2212 are accepted."""
    try:
        value = float(_normalize_number(text))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def parse_scaled_integer(text: str, scale: int) -> int:
    """Multiply a `text` that `is_number` by `scale`. A float would lose a timestamp's digits."""
    return int(Decimal(_normalize_number(text)) * scale) if parse_float(text) else 0


def is_number(text: str) -> bool:
    return parse_float(text) is not None


def _normalize_number(text: str) -> str:
    return text.replace(",", ".").replace("−", "-")
