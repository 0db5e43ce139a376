"""Lengths of time, as people write them."""

import math
import re

from .errors import SpecError

_SPELLINGS = {
    0.001: "ms msec millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_UNITS = {name: size for size, names in _SPELLINGS.items() for name in names.split()}
_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"


def seconds(value: object) -> float:
    """From `30`, `"30"`, `"30s"`, `"1h 30m"` or `"inf"`. Raises `ValueError`."""
    text = str(value).strip().lower()
    if text in ("none", "never", "unlimited"):
        return math.inf
    try:
        total = float(text)
    except ValueError:
        parts = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART})+", text) else []
        known = parts and all(unit in _UNITS for _, unit in parts)
        total = sum(float(count) * _UNITS[unit] for count, unit in parts) if known else math.nan
    if not total >= 0:
        raise ValueError('must be a length of time, such as 30, "30s", "5m" or "inf"')
    return total


def option_seconds(option: str, text: str) -> float:
    try:
        return seconds(text)
    except ValueError as error:
        raise SpecError(f"{option} {error}, not {text!r}") from None
