"""The operator table on `opencl`, against LiteRT. Many cases make one model, since each program is slow to build."""

import pytest

import ulna
from support.cases import all_cases
from support.opencl_devices import baseline  # noqa: F401
from support.tflite_files import litert
from ulna.compiler.sources import import_graph
from ulna.graph import Graph

CASES = all_cases()
BATCHES = 24


def side_by_side(cases):
    """Each input and output is named "<its case's position> <its own name>"."""
    graphs = [import_graph(memoryview(bytes(case.model())), None, {}, None) for case in cases]
    for number, graph in enumerate(graphs):
        for value in graph.inputs:
            value.name = f"{number} {value.name}"
    return Graph(
        [value for graph in graphs for value in graph.inputs],
        [value for graph in graphs for value in graph.outputs],
        [f"{number} {name}" for number, graph in enumerate(graphs) for name in graph.output_names],
        [state for graph in graphs for state in graph.states],
    )


def assert_match_litert(cases):
    model = ulna.load(side_by_side(cases), backends=["opencl", "reference"])
    if not any(case.falls_back for case in cases):
        reasons = {reason for entry in model.placement for _, reason in entry.declined}
        documented = ("float64", "too little work", "depend on data")
        assert all(any(words in reason for words in documented) for reason in reasons), reasons
    feeds, oracles = [case.feed() for case in cases], [litert(case.model()) for case in cases]
    inputs = {f"{number} {name}": array for number, feed in enumerate(feeds) for name, array in feed.items()}
    for _ in range(2):  # The second run shows whether state is carried, and nothing else is.
        outputs = model.run(inputs)
        for number, (case, feed, oracle) in enumerate(zip(cases, feeds, oracles, strict=True)):
            expected = oracle(feed)
            try:
                case.assert_matches({name: outputs[f"{number} {name}"] for name in expected}, expected)
            except AssertionError as error:
                raise AssertionError(case.name) from error


@pytest.mark.usefixtures("baseline")
def test_a_sample_matches_litert():
    assert_match_litert([case for case in CASES if not case.falls_back][:: len(CASES) // 8])


@pytest.mark.whole_table
@pytest.mark.usefixtures("baseline")
@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_case_matches_litert(batch):
    """Neighbours in the table share kernels, so a batch is a stretch of it."""
    cases = [case for case in CASES if not case.falls_back]
    assert_match_litert(cases[len(cases) * batch // BATCHES : len(cases) * (batch + 1) // BATCHES])


@pytest.mark.whole_table
@pytest.mark.usefixtures("baseline")
def test_small_cases_match_litert():
    """As much as a simulated device has time for."""
    small = [case for case in CASES if len(case.model()) + sum(x.size for x in case.feed().values()) < 2500]
    assert_match_litert([case for case in small if not case.falls_back][::4])


@pytest.mark.whole_table
@pytest.mark.usefixtures("baseline")
def test_cases_that_need_the_reference_match_litert():
    assert_match_litert([case for case in CASES if case.falls_back])
