"""Read metrics from what a benchmark printed, or from its result file.

The last line that gives a name wins, even with NaN: an earlier good value never hides it. A misread
is a false verdict, so whatever could mean two things is reported, and never guessed.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

MAX_METRICS = 40
MAX_NAME = 100
MAX_DEPTH = 8
MAX_MAGNITUDE = 1e150  # The gate squares what it is given.

_REDRAW = re.compile(r"\r\n?|\x08+\r?|\x1b\[[\d;]*[ADFGH]")
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*|[ -/]*[0-~])|[\x00-\x08\x0b\x0c\x0e-\x1f\ufeff]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_OBJECT = re.compile(r'\{\s*"')
_INSIDE_JSON = re.compile(r'(^,|\},|":\s*\[?)\s*\Z')
_VALUE = r"""
    ["']? [^\S\n]*+ [:=] [^\S\n]*+
    (
        [-+]?\d{1,3} (?:[^\S\n\t]\d{3})+ (?![\d%/]) \S{0,20}  # `1 024` stays whole, to be refused whole,
      | (?:[^\s,;|)\]}] | ,(?=\d)){0,400}                     # as do `3,2` and `1,024`,
        (?:[ ](?:[-=]+>|[\u2192\u00d7/*]|x(?=[ ]?10))[ ]?[-+.]?\d[\d.]{0,20})?  # `5 -> 3` and `45 / 50`
    )
"""
# In `train loss: 1`, the word before the name may make it another quantity.
_SERIES = re.compile(r"\b(train(ing)?|val(id(ation)?)?|test|dev|eval|best|base(line)?|prev(ious)?) $", re.IGNORECASE)


class Reading(NamedTuple):
    values: dict[str, float]
    invalid: dict[str, str]  # wanted names with no usable last value; each text goes on from "NAME is"


class _Unclear(str):
    """In place of a value: why there is none."""


class _Object(list[tuple[str, Any]]):
    """A JSON object as its pairs, since a dict would hide a key that is given twice."""


_DECODER = json.JSONDecoder(object_pairs_hook=_Object, parse_int=float)


def plain(text: str) -> str:
    """Terminal output without colour codes, and with each redraw of a progress bar on its own line."""
    return _ESCAPES.sub("", _REDRAW.sub("\n", text))


def from_output(text: str, wanted: Collection[str]) -> Reading:
    found: dict[str, Any] = {}
    series: dict[str, set[str]] = {name: set() for name in wanted}
    for mentions in _statements(plain(text), wanted):
        last = _once((name, value) for _, name, value in mentions)
        for word, name, _ in (mention for mention in mentions if mention[1] in series):
            series[name].add(f"{word}{name}")
            if word and len(series[name]) > 1:
                names = " and ".join(f"`{it}`" for it in sorted(series[name])[:3])
                last[name] = _Unclear(f"printed as {names}; give the metric a name of its own")
        for name, value in last.items():
            found.pop(name, None)
            found[name] = value
    return _sort_out(found, wanted)


def from_json(text: str, wanted: Collection[str]) -> Reading:
    try:
        document = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        return Reading({}, dict.fromkeys(wanted, f"in a file that is not JSON ({error})"[:120]))
    return _sort_out(_once(_flatten(document)) if isinstance(document, _Object) else {}, wanted)


def _statements(text: str, wanted: Collection[str]) -> Iterator[list[tuple[str, str, Any]]]:
    """What each line or JSON object says: names and values, each with the word that qualifies it, if any."""
    names = "|".join([*map(re.escape, sorted(wanted, key=len, reverse=True)), r"[A-Za-z_][\w./@-]{0,99}"])
    # Looking ahead lets `INFO: loss=3` yield `loss` as well as `INFO`.
    pair = re.compile(rf"(?<![\w/@-])(?<!\w\.)({names})(?={_VALUE})", re.VERBOSE)
    for between, value in _objects(text):
        for line in between.split("\n"):
            if matches := list(pair.finditer(line)):
                words = (_SERIES.search(line, max(0, it.start() - 12), it.start()) for it in matches)
                yield [(w[0].lower() if w else "", m[1], _number(m[2])) for w, m in zip(words, matches, strict=True)]
        if _INSIDE_JSON.search(between[-200:]):
            part = _Unclear("in a list, or in JSON that is cut off; print it in an object of its own")
            yield [("", name, part) for name, _ in _flatten(value)]
        else:
            yield [("", *mention) for mention in _flatten(value)]


def _objects(text: str) -> Iterator[tuple[str, _Object]]:
    """Each JSON object in the text, on one line or on many, with the text before it."""
    done = at = offset = 0
    rest = text
    while match := _OBJECT.search(text, at):
        start = match.start()
        if start - offset > 8192:  # A decoding error counts every line before it.
            offset, rest = start, text[start:]
        try:
            value, end = _DECODER.raw_decode(rest, start - offset)
        except ValueError:
            at = start + 1
        except RecursionError:  # It took at least this many brackets, and each would fail as slowly.
            at = start + 900
        else:
            yield text[done:start], value
            done = at = offset + end
    yield text[done:], _Object()


def _flatten(pairs: _Object, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    name = dict(pairs).get("metric")
    for key, value in pairs:
        key = prefix + (name if key == "value" and isinstance(name, str) else key)
        yield key, value
        if isinstance(value, _Object) and depth < MAX_DEPTH:
            yield from _flatten(value, f"{key}.", depth + 1)


def _once(mentions: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The values that one line or one object gives. Which of two was meant is not for the kernel to say."""
    values: dict[str, Any] = {}
    for name, value in mentions:
        if values.setdefault(name, value) is not value and values[name] != value:
            values[name] = _Unclear("given twice in one line or object, with different values; give it once")
    return values


def _number(word: str) -> float | str:
    bare = word.replace("\u2212", "-").rstrip("\"'").removesuffix(".")
    return float(bare) if _NUMBER.fullmatch(bare) else word or _Unclear("printed with no value")


def _sort_out(found: dict[str, Any], wanted: Collection[str]) -> Reading:
    finite = {name: value for name, value in found.items() if isinstance(value, float) and abs(value) < MAX_MAGNITUDE}
    others = [name for name in finite if name not in wanted and len(name) <= MAX_NAME and name.isprintable()]
    kept = [name for name in wanted if name in finite] + others[-MAX_METRICS:]
    invalid = {name: _describe(found[name]) for name in wanted if name in found and name not in finite}
    return Reading({name: finite[name] for name in kept}, invalid)


def _describe(value: object) -> str:
    if isinstance(value, list):
        return "a list or an object, not a number"
    return str(value) if isinstance(value, _Unclear) else ascii(value)[:60]
