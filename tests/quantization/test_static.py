"""`ulna.quantize` with samples."""

import tracemalloc

import numpy as np
import pytest

import ulna
from support.float_networks import SIDE, Layers, classifier, image, pictures, relative_error
from support.onnx_files import build, noise
from ulna import builder as nn
from ulna.ops.linear import Linear
from ulna.quantization.histogram import Histogram
from ulna.quantization.weights import Moments

UNSEEN = pictures(8, seed=1)


def quantized(source, samples=None, **options):
    reports = []
    graph = ulna.quantize(source, pictures(24) if samples is None else samples, report=reports.append, **options)
    return graph, *reports


def layer_inputs(graph):
    return [node.operands[0].dtype.name for node in graph.nodes if isinstance(node.operator, Linear)]


def test_a_classifier_computes_in_int8_and_reports_its_error(tmp_path):
    graph, report = quantized(classifier(), iter(pictures(32)))
    ulna.save(graph, tmp_path / "model.ulna")
    error = relative_error(tmp_path / "model.ulna", classifier(), UNSEEN)
    assert layer_inputs(graph) == ["int8"] * 4 and error < 0.01
    assert report.accuracy.errors == {"scores": pytest.approx(error, rel=0.5)}
    assert (report.accuracy.top_1_agreement, report.accuracy.samples, report.calibration_samples) == (1, 8, 24)
    assert (report.quantized_layers, report.float_layers) == (4, [])
    before, after = (ulna.load(source, backends=["reference"]) for source in (classifier(), graph))
    assert (after.inputs, after.outputs) == (before.inputs, before.outputs)


def test_open_sizes_skips_and_tables_stay_on_codes():
    layers = Layers()
    skip = layers.conv(nn.input("image", ["n", "h", "w", 3]), 8, 3)
    skip = skip * nn.sigmoid(skip)
    x = nn.conv_transpose(nn.max_pool(skip, 2), layers.random.normal(0, 0.3, (8, 2, 2, 8)), strides=2)
    source = nn.graph(layers.conv(nn.concatenate([skip, x], axis=3), 4))
    graph, _ = quantized(source, pictures(12) + pictures(12, side=8))
    assert [node.output.dtype.name for node in graph.nodes if node.operator.name in ("Pool", "Concatenate")] == [
        "int8"
    ] * 2
    assert relative_error(graph, source, pictures(4, seed=1, side=10)) < 0.04


def test_scores_beside_boxes_survive():
    layers = Layers()
    x = nn.relu(layers.conv(image(), 16, 3))
    source = nn.graph(nn.concatenate([layers.conv(x, 4) * 600, nn.sigmoid(layers.conv(x, 5) - 4)], axis=3))
    graph, report = quantized(source)
    scores = relative_error(graph, source, UNSEEN, np.s_[..., 4:])
    assert scores < 0.02 and report.accuracy.worst > 0.7 * scores and layer_inputs(graph) == ["int8"] * 3


def delicate():
    """Its third layer reads a small signal beside a huge one, which it ignores."""
    layers = Layers()
    x = layers.conv(nn.relu(layers.conv(image(), 8, 3)), 8)
    x = nn.concatenate([x, x * 3000], axis=3)
    weights = layers.random.normal(size=(8, 1, 1, 16)) * (np.arange(16) < 8)
    return nn.graph(layers.conv(nn.relu(nn.conv(x, weights)), 4))


def test_only_the_layer_that_costs_too_much_stays_in_float():
    graph, report = quantized(delicate())
    assert layer_inputs(graph) == ["int8", "int8", "float32", "int8"]
    assert relative_error(graph, delicate(), UNSEEN) < 0.03
    (layer,) = report.float_layers
    assert "test_static.py" in layer.layer and "alone gives an error of" in layer.reason


def test_a_budget_that_cannot_be_met_is_refused():
    with pytest.raises(ulna.Error, match=r"cannot meet the error budget of 1e-06 .* least error .* is 0\.0"):
        quantized(nn.graph(Layers().conv(image(), 8, 3)), budget=1e-6)


def test_weak_channels_keep_their_precision():
    """Without gains, the weakest would have 16 codes."""
    layers, gains = Layers(), np.geomspace(1 / 16, 1, 8)
    source = nn.graph(layers.conv(nn.relu(layers.conv(image(), 8, 3, gains=gains)), 8, 3, groups=8, gains=1 / gains))
    assert relative_error(quantized(source)[0], source, UNSEEN) < 0.012


def test_a_wild_sample_is_left_out():
    samples = pictures(24)
    samples[5][0, 3, 3] = 1e4
    graph, report = quantized(classifier(), samples)
    assert report.outliers == [5] and not report.float_layers
    assert relative_error(graph, classifier(), UNSEEN) < 0.01


def test_a_range_gives_up_rare_values_only_where_that_pays():
    values, histogram = np.random.default_rng(0).uniform(-1, 3, 8_000_000).astype(np.float32), Histogram()
    histogram.add(values)
    assert histogram.best_element().decode(np.int8([-128, 127])) == pytest.approx([-1, 3], abs=0.01)
    histogram.add(np.float32([30]))
    assert 3 <= histogram.best_element().decode(np.int8([127])) < 20


def test_rounding_weights_makes_up_for_its_errors():
    (layer,) = nn.graph(Layers().conv(image(), 8, 3)).nodes
    moments, (_, weights, bias) = Moments(layer), layer.operands
    for sample in pictures(24):
        moments.add(sample)
    rounded = moments.rounded(np.ones(1, np.float32), 1 / 255)
    scales, x = rounded.scales.reshape(-1, 1, 1, 1), np.concatenate(pictures(64, seed=1))
    exact, ours, nearest = (
        layer.evaluate([x, each.astype(np.float32), offset])[0]
        for each, offset in (
            (weights.data, bias.data),
            (rounded.codes * scales, rounded.bias),
            (np.rint(weights.data / scales) * scales, bias.data),
        )
    )
    assert (ours - exact).std((0, 1, 2)).mean() < 0.8 * (nearest - exact).std((0, 1, 2)).mean()
    assert np.abs((ours - exact).mean((0, 1, 2))).max() < 0.1 * np.abs((nearest - exact).mean((0, 1, 2))).max()


def test_what_a_choice_is_made_from_is_measured():
    graph, report = quantized(nn.graph({"classes": Layers().conv(image(), 8, 3).argmax(axis=3)}))
    assert 0 < report.accuracy.errors["classes"] < 0.01 and graph.outputs[0].dtype == np.int32


def test_a_float16_model_keeps_its_types():
    weights = {"w": noise(8, 3, 3, 3, dtype=np.float16), "v": noise(4, 8, 1, 1, dtype=np.float16)}
    model = build(f"float16[1, 3, {SIDE}, {SIDE}] x", "a = Conv(x, w) b = Relu(a) y = Conv(b, v)", **weights)
    samples = [x.transpose(0, 3, 1, 2).astype(np.float16) for x in pictures(28)]
    graph, _ = quantized(model.SerializeToString(), samples[:24])
    assert layer_inputs(graph) == ["int8"] * 2 and graph.inputs[0].dtype == graph.outputs[0].dtype == np.float16
    assert relative_error(graph, model.SerializeToString(), samples[24:]) < 0.02


def test_memory_does_not_grow_with_the_samples():
    source = nn.graph(nn.dense(nn.input("x", [256, 64]), np.eye(4, 64)))

    def peak(count):
        random = np.random.default_rng(0)
        tracemalloc.start()
        try:
            ulna.quantize(source, (random.random((256, 64), np.float32) for _ in range(count)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert -peak(16) + peak(80) < 16 * 256 * 64 * 4  # A quarter of what the further samples take.


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], r"too few samples \(0\)"),
        (pictures(7), r"too few samples \(7\)"),
        (pictures(1) * 20, "the samples are constant"),
        (pictures(3) * 9, r"too few of the 27 samples differ \(3\)"),
        ([np.full_like(UNSEEN[0], level) for level in range(9)], "each sample is constant"),
        ([*pictures(9), UNSEEN[0] * np.nan], "sample 10: the input 'image' holds values that are not finite"),
        ([*pictures(2), UNSEEN[0][0]], "sample 3: expected the input 'image'"),
        ([x * np.float32(3e38) for x in pictures(9)], "sample 1: .* gives values that are not finite"),
        ("photos", "samples must be a list"),
        (None, "needs samples"),
    ],
)
def test_bad_samples_are_refused(samples, message):
    layers = Layers()
    with pytest.raises(ulna.InputError, match=message):
        ulna.quantize(nn.graph(layers.conv(layers.conv(image(), 4), 4)), samples)


@pytest.mark.parametrize("option", [{"budget": 0}, {"budget": np.nan}, {"weights": "int2"}, {"block_size": 12}])
def test_bad_options_are_refused(option):
    with pytest.raises(ulna.Error, match=f"{next(iter(option))} must be"):
        ulna.quantize(classifier(), UNSEEN, **option)


def test_a_model_without_float_layers_is_refused():
    with pytest.raises(ulna.UnsupportedError, match="nothing to quantize"):
        ulna.quantize(nn.graph(nn.relu(image())), UNSEEN)
