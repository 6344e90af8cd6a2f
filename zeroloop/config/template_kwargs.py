"""The type of `chat_template_kwargs`, whose value is a mapping.

It is kept as JSON text, since that passes through a run's recipe.yaml unchanged: there, the text "1" and the number 1
would be read back alike.
"""

import json
import re
from typing import Any, NewType

JsonObject = NewType("JsonObject", str)

JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?", re.IGNORECASE)


def parse_json_object(raw: object) -> JsonObject:
    """From JSON text, or from a recipe's mapping, all of whose scalars are still text. Raises ValueError."""
    try:
        value = json.loads(raw) if isinstance(raw, str) else with_typed_scalars(raw)
    except RecursionError:
        raise ValueError(raw) from None
    if not isinstance(value, dict):
        raise ValueError(raw)
    return JsonObject(json.dumps(value, sort_keys=True, ensure_ascii=False))


def with_typed_scalars(raw: Any) -> Any:
    if isinstance(raw, dict):
        return {name: with_typed_scalars(value) for name, value in raw.items()}
    if isinstance(raw, list):
        return [with_typed_scalars(value) for value in raw]
    if isinstance(raw, str) and JSON_SCALAR.fullmatch(raw):
        return json.loads(raw.lower())
    return raw
