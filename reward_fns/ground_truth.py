"""Decoding of a row's `ground_truth`, and the error for an invalid one."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

_decode_json = json.JSONDecoder().raw_decode  # on a short text, `json.loads` spends half its time around this call


def create_error(cause: str, value: object) -> ValueError:
    """Return the error for a `ground_truth` whose `value` is invalid because of `cause`."""
    return ValueError(f"Invalid ground_truth: {cause}, got {reprlib.repr(value)}. Rebuild or re-import the data file.")


def read_fields(ground_truth: object, keys: tuple[str, ...]) -> list[Any]:
    """Return the values of `keys` in `ground_truth`, a JSON object or a mapping. Raises ValueError if invalid."""
    fields = ground_truth
    if isinstance(ground_truth, str):
        text = ground_truth.strip()
        try:
            fields, end = _decode_json(text)
        except (ValueError, RecursionError) as error:
            raise create_error(f"expected JSON ({error})", ground_truth) from None
        if end != len(text):
            raise create_error("expected JSON with nothing after it", ground_truth)
    if not isinstance(fields, (dict, Mapping)):  # naming dict first skips the slow abstract check
        raise create_error(f"expected an object with {', '.join(keys)}", fields)
    try:
        return [fields[key] for key in keys]
    except KeyError as error:
        raise create_error(f"expected the key {error}", list(fields)) from None


def read_list(key: str, value: Any) -> list[Any]:
    """Return the field `key` as a new list. Raises ValueError unless `value` is a non-empty list, tuple or array."""
    if type(value) is list and value:
        return value.copy()
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, (list, tuple)) or not items:
        raise create_error(f"{key!r} must be a non-empty list", value)
    return list(items)
