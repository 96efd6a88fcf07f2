import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outerloop.common.metrics import MAX_METRICS, from_json, from_output
from tests.support.capped import capped

STALE = "loss: 99\n"


@pytest.mark.parametrize(
    "output",
    [
        "loss: 3.2",
        "loss=3.2\r\n",
        "loss = +32e-1.",
        "loss:\u00a03.2",
        '{"loss": 3.2}',
        '{"metric": "loss", "value": 3.2}',
        json.dumps({"loss": 3.2, "train": {"loss": 1}, "history": [{"loss": 7}]}, indent=2),
        '2026-01-02 10:11:12,345 INFO train.py:12 {"loss": 3.2, "note": "loss: 1"}',
        "[rank0] INFO:root:loss: 3.2",
        'level=info msg="loss: 3.2"',
        "{'loss': 3.2, 'epoch': 1.0}",
        "\x1b[1;32mloss\x1b[0m: \x1b[1m3.2\x1b(B\x1b[m",
        "\x1b]0;a title\x07\x1b7loss: 3.2\x1b8",
        "\x1b]0;a title that never ends\nloss: 3.2",
        " 50%|##| 1/2 [00:01<00:01, loss=5]\r100%|####| 2/2 [00:02<00:00, loss=3.2]",
        "1/2 - loss: 5\b\b\b\b\b\b2/2 - loss: 3.2 - 3s/epoch",
        "loss: 3.2\x1b[1G50 steps",
        "......loss: 3.2",
        "\ufffd\ufffd loss: 3.2 \ufffd",
        "loss: 3.2 \u00b1 0.1",
        "step=5,loss=3.2,acc=0.9",
        "loss: 3.2\nval_loss: 1\ntrain/loss: 1\ntrain.loss=1\nloss_scale: 1\n--loss=1\nthe loss fell",
        "train loss: 1\nloss: 3.2",
        "final loss: 3.2",
        '{"step": oops}\n' * 500 + '{"metric": "loss", "value": 3.2}',
        '{"cut": "off",\n{"metric": "loss", "value": 3.2}',
    ],
    ids=lambda output: ascii(output[-40:]),
)
def test_the_last_value_is_read_however_it_is_dressed(output):
    reading = from_output(STALE + output, ["loss"])
    assert (reading.values.get("loss"), reading.invalid) == (3.2, {})


@pytest.mark.parametrize(
    ("output", "why"),
    [
        ("loss: nan", "'nan'"),
        ("loss: -inf", "'-inf'"),
        ("loss: 1e999", "inf"),
        ("loss: " + "9" * 200, "1e+200"),
        ('{"loss": NaN}', "nan"),
        ('{"loss": true}', "True"),
        ('{"loss": null}', "None"),
        ('{"loss": "3.2"}', "'3.2'"),
        ('{"loss": [3.2]}', "a list"),
        ('{"loss": ' + "9" * 5000 + "}", "inf"),
        ("loss: ", "no value"),
        ("loss: 3,2", "'3,2'"),
        ("loss: 1,024.5", "'1,024.5'"),
        ("loss: 1 024.5", "'1 024.5'"),
        ("loss: 95%", "'95%'"),
        ("loss: 1.2k", "'1.2k'"),
        ("loss: 1:30", "'1:30'"),
        ("loss: 5 -> 3", "'5 -> 3'"),
        ("loss: 45 / 50", "'45 / 50'"),
        ("loss: 1.2 x 10^-3", "'1.2 x 10'"),
        ("loss: tensor(3.2)", "tensor"),
        ("loss: 1 | loss: 2", "twice"),
        ('{"loss": 1, "loss": 2}', "twice"),
        ('{"loss": nan, "train": {"loss": 1}}', "cut off"),
        ("{'loss': 2, 'train': {'loss': 1}}", "twice"),
        ('[{"loss": 1}, {"loss": 2}]', "in a list"),
        ("val loss: 2\ntrain loss: 1", "`train loss` and `val loss`"),
        ("Best loss: 1", "`best loss` and `loss`"),
    ],
    ids=lambda text: ascii(text[:40]),
)
def test_a_last_value_that_is_no_plain_number_is_named_and_hides_the_earlier_one(output, why):
    reading = from_output(STALE + output, ["loss"])
    assert "loss" not in reading.values and why in reading.invalid["loss"]


def test_a_name_may_hold_spaces_accents_and_signs():
    output = "train loss: 1, val loss: 2\npr\u00e9cision (top#1) = 3\npass@1: 4"
    wanted = ["val loss", "pr\u00e9cision (top#1)", "pass@1"]
    assert [from_output(output, wanted).values[name] for name in wanted] == [2, 3, 4]


def test_one_series_needs_no_name_of_its_own():
    assert from_output("val loss: 5\nval loss: 2", ["loss"]).values == {"loss": 2}


def test_absence_is_neither_a_value_nor_invalid():
    assert from_output("val_loss: 1", ["loss"]) == ({"val_loss": 1}, {})


def test_the_wanted_metric_outlasts_any_number_of_others():
    values = from_output(STALE + "".join(f"m{n}: {n}\n" for n in range(500)), ["loss"]).values
    assert values["loss"] == 99 and len(values) == 1 + MAX_METRICS


def test_a_result_file_is_read_by_dotted_key():
    assert from_json('{"val": {"loss": 3}, "loss": 1}', ["val.loss"]).values == {"val.loss": 3, "loss": 1}
    assert "twice" in from_json('{"val": {"loss": 3}, "val.loss": 1}', ["val.loss"]).invalid["val.loss"]
    assert "not JSON" in from_json('{"loss": 3', ["loss"]).invalid["loss"]
    assert "not JSON" in from_json("[" * 100_000, ["loss"]).invalid["loss"]


FORMS = ["loss: {}", "loss={}", '{{"loss": {}}}', '{{"metric": "loss", "value": {}}}', '{{\n  "loss": {}\n}}']
noise = st.lists(st.sampled_from([*'{}[]":,= \n\r\t\\.-1e\x1b\x00\u00e9', "val_loss", '{"a": ', "\x1b["]), max_size=30)


@given(st.floats(-1e149, 1e149), st.sampled_from(FORMS), noise, noise)
def test_noise_on_other_lines_never_changes_a_value(value, form, before, after):
    output = f"{STALE}{''.join(before)}\n{form.format(repr(value))}\n{''.join(after)}"
    reading = from_output(output, ["loss"])
    # Noise that opens a JSON object can swallow the line. That may hide the value, but only loudly.
    if '{"' in "".join(before) and "loss" in reading.invalid:
        return
    assert reading.values["loss"] == value


@given(st.text() | noise.map(lambda parts: "loss" + "".join(parts)))
def test_any_text_gives_finite_numbers_or_a_reason(text):
    for reading in (from_output(text, ["loss"]), from_json(text, ["loss"])):
        assert all(math.isfinite(value) for value in reading.values.values())
        assert not reading.values.keys() & reading.invalid.keys()


def test_output_that_is_hard_to_parse_is_read_within_the_caps():
    lines = capped("""
        from outerloop.common.metrics import from_output
        for junk in ('{"', '{"a":', '{"a":\\n', "a=", "a", " ", "\\x1b[", "\\x1b]", "1 "):
            print(from_output("x:" + junk * (100_000 // len(junk)) + "\\nloss: 3", ["loss"]).values["loss"])
    """)
    assert lines == ["3.0"] * 9
