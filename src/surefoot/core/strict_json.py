"""JSON that any parser reads, and from which infinities and NaN come back as they were."""

import json
import math
import re

from surefoot.core.nested import Settings

_NAN = {"not_a_number": True}
_SPELLINGS = {"Infinity": "1e999", "NaN": json.dumps(_NAN)}
_TEXT_OR_CONSTANT = re.compile(r'"(?:[^"\\]+|\\.)*+"|Infinity|NaN')


def encoded(value: object, indent: int) -> bytes:
    """What JSON has no type for is written as text."""
    text = json.dumps(value, indent=indent, ensure_ascii=False, default=str)
    text = _TEXT_OR_CONSTANT.sub(lambda match: _SPELLINGS.get(match[0], match[0]), text)
    return f"{text}\n".encode(errors="backslashreplace")  # A file's name need not be Unicode.


def decoded(contents: bytes) -> object:
    """Raises a `ValueError` for whatever is not JSON."""
    try:
        return json.loads(contents, object_hook=with_nan)
    except RecursionError as error:
        raise ValueError("It is nested too deeply.") from error


def with_nan(entries: Settings) -> Settings | float:
    return math.nan if entries == _NAN else entries
