"""Read metrics from what a benchmark printed, or from its result file.

The last mention of a name wins, even where it is NaN: an earlier good value never hides it.
"""

import json
import math
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

MAX_METRICS = 40
MAX_NAME = 100
MAX_DEPTH = 8

_ESCAPES = re.compile(
    r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)?|[(@-_].?)|[\x00-\x08\x0b\x0c\x0e-\x1f\ufeff]"
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_OBJECT = re.compile(r'\{\s*"')
# A value ends at a space or at punctuation, but `3,2` and `1,024` stay whole, to be refused whole.
_VALUE = r"""["']?[ \t]*[:=][ \t]*((?:[^\s,;|)\]}]|,(?=\d)){1,100})"""


class Reading(NamedTuple):
    values: dict[str, float]
    invalid: dict[str, str]  # wanted names whose last value is no finite number


def plain(text: str) -> str:
    """Terminal output without colour codes, and with each redraw of a progress bar on its own line."""
    return _ESCAPES.sub("", text).replace("\r\n", "\n").replace("\r", "\n")


def from_output(text: str, wanted: Collection[str]) -> Reading:
    text = plain(text)
    found: dict[str, Any] = {}
    names = "|".join([*map(re.escape, sorted(wanted, key=len, reverse=True)), r"[A-Za-z_][\w./@-]{0,99}"])
    # Looking ahead lets `INFO: loss=3` yield `loss` as well as `INFO`.
    pair = re.compile(rf"(?<![\w./@-])({names})(?={_VALUE})")
    for piece in _pieces(text):
        if isinstance(piece, dict):
            mentions = list(_flatten(piece))
        else:
            mentions = [(match[1], _number(match[2])) for match in pair.finditer(piece)]
        for name, value in mentions:
            found.pop(name, None)
            found[name] = value
    return _sort_out(found, wanted)


def from_json(text: str, wanted: Collection[str]) -> Reading:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        return Reading({}, dict.fromkeys(wanted, f"in a file that is not JSON ({error})"[:120]))
    return _sort_out(dict(_flatten(document)) if isinstance(document, dict) else {}, wanted)


def _pieces(text: str) -> Iterator[str | dict[str, Any]]:
    """The JSON objects in the text, on one line or on many, and the text between them."""
    decoder, done = json.JSONDecoder(), 0
    misses = 0
    for start in (match.start() for match in _OBJECT.finditer(text)):
        if start < done or misses > 200:  # Each miss may scan far ahead.
            continue
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            misses += 1
            continue
        yield text[done:start]
        yield value
        done = end
    yield text[done:]


def _flatten(mapping: dict[str, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(mapping.get("metric"), str) and "value" in mapping:
        mapping = {mapping["metric"]: mapping["value"]} | {k: v for k, v in mapping.items() if k != "value"}
    for key, value in mapping.items():
        yield prefix + key, value
        if isinstance(value, dict) and depth < MAX_DEPTH:
            yield from _flatten(value, f"{prefix}{key}.", depth + 1)


def _number(word: str) -> float | str:
    bare = word.replace("\u2212", "-").removesuffix(".")
    return float(bare) if _NUMBER.fullmatch(bare) else word


def _sort_out(found: dict[str, Any], wanted: Collection[str]) -> Reading:
    finite = {
        name: float(value)
        for name, value in found.items()
        if type(value) in (int, float) and abs(value) < 1e150 and math.isfinite(value)
    }
    others = [name for name in finite if name not in wanted and len(name) <= MAX_NAME and name.isprintable()]
    kept = [name for name in wanted if name in finite] + others[-MAX_METRICS:]
    invalid = {name: ascii(found[name])[:60] for name in wanted if name in found and name not in finite}
    return Reading({name: finite[name] for name in kept}, invalid)
