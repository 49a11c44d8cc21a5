import pytest

from calibrant.errors import SpecError
from calibrant.spec.parsing import parse_spec


@pytest.mark.parametrize(
    ("written", "meant"),
    [("min_sqnr", "quality.min_sqnr_db"), ("tokeniser", "preprocess.tokenizer"), ("target", "targets")],
)
def test_a_misspelt_field_is_looked_for_among_nested_ones_too(written, meant):
    with pytest.raises(SpecError, match=f'did you mean "{meant}"'):
        parse_spec({"model": "m.onnx", written: 1})
