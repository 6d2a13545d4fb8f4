import pytest
from hypothesis import given
from hypothesis import strategies as st

from partialf.inputs.plink.field_index import FieldIndex


@given(st.text("a0é\x00\x08\x0e\x1b! \t\n\x0b\r\x1c\x1f\x85\xa0\u2003"), st.integers(1, 3))
def test_read_strings_with_any_whitespace_equals_str_split(text, step):
    index, expected = FieldIndex(text.encode()), text.split()
    assert index.count == len(expected)
    assert index.read_strings(slice(step - 1, None, step)) == expected[step - 1 :: step]


@given(st.lists(st.text("0123456789", min_size=1, max_size=15)))
def test_parse_digits_with_up_to_15_digits_equals_float(fields):
    values = FieldIndex("\t".join(fields).encode()).parse_digits(slice(None))
    assert values.tolist() == list(map(float, fields))


@pytest.mark.parametrize("field", ["-1", "1.5", "1e3", "/", ":", "1" * 16])
def test_parse_digits_with_other_text_returns_none(field):
    assert FieldIndex(f"12 {field} 3".encode()).parse_digits(slice(None)) is None
