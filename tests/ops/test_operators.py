"""The operator table on every backend, against LiteRT's reference kernels."""

import pytest

import ulna
from support.cases import all_cases
from support.tflite_files import litert


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_matches_litert(case, backend):
    data, inputs = case.model(), case.feed()
    oracle = litert(data)
    model = ulna.load(data, backends=[backend, "reference"] if case.falls_back else [backend], threads=1)
    for _ in range(2):  # The second run shows whether state is carried, and nothing else is.
        case.assert_matches(model.run(inputs), oracle(inputs))


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_matches_litert_after_saving(case, tmp_path):
    data, inputs = case.model(), case.feed()
    ulna.save(data, tmp_path / "model.ulna")
    oracle = litert(data)
    model = ulna.load(tmp_path / "model.ulna", backends=["reference"], threads=1)
    for _ in range(2):
        case.assert_matches(model.run(inputs), oracle(inputs))
