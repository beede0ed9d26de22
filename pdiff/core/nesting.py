"""Naming what nested values hold."""

from typing import Any


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    """What nested dictionaries and tuples hold, under names such as `guidance.0.channels`."""
    if not isinstance(value, dict | tuple | list):
        return {name: value}
    keys = value if isinstance(value, dict) else getattr(value, "_fields", range(len(value)))
    items = value.values() if isinstance(value, dict) else value
    found: dict[str, Any] = {}
    for key, item in zip(keys, items, strict=True):
        found |= leaves(item, f"{name}.{key}" if name else str(key))
    return found
