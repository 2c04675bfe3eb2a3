"""Published models on every backend, against LiteRT's reference kernels."""

import numpy as np
import pytest

import ulna
from support.cases import random_array, seeded
from support.tflite_files import litert

MODELS = [
    "mobilenet_v1_025_128_uint8",
    "tiny_ad_int8",
    "tiny_kws_int8",
    "tiny_resnet8_f32",
    "tiny_resnet8_int8",
]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", MODELS)
def test_matches_litert(real_models, name, backend):
    data = (real_models / f"{name}.tflite").read_bytes()
    oracle, random = litert(data), seeded(name)
    for threads in (1, 2):  # The second load is from the cache.
        model = ulna.load(data, backends=[backend], threads=threads)
        inputs = {spec.name: random_array(random, spec.dtype, spec.shape) for spec in model.inputs}
        outputs = model.run(inputs)
        for output, expected in oracle(inputs).items():
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(outputs[output], expected, rtol=1e-4, atol=1e-6, strict=True)
            else:
                np.testing.assert_array_equal(outputs[output], expected, strict=True)
