import numpy as np
import pytest

from support.command_line import ulna_command, write_echo
from support.tflite_files import Tensor
from ulna import InputError, TensorSpec
from ulna.cli.number_files import read_numbers


@pytest.fixture
def run(tmp_path):
    model = write_echo(tmp_path, Tensor("float32", (2, 2), name="x"))

    def on(text):
        (tmp_path / "x.csv").write_bytes(text.encode())
        return ulna_command("run", model, tmp_path / "x.csv", "--json")

    return on


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff0.5,-1\r\n2,3e1\r\n\r\n",
        '"0.5","-1"\n"2","30"',
        "0.5;\u22121\r2;30\r",
        "0.5\t-1\n\n2\t30\n",
        "[[0.5, -1],\n [2, 30]]",
        "0.5,-1,,\n,,,\n2,30,,\n",
        "a,b\n0.5,-1\n2,30",
        "Readings of 3 May\n\nx1 x2\n0.5 -1\n2 30",
        "2024 survey,\nExported,2025\n,\nx (m),y (m)\n0.5,-1\n2,30",
        "# saved by numpy\n0.5 -1  # first\n# 7 7\n2 30",
        "sep=;\na;b\n0,5;-1\n2;30,0",
        '"0,5",-1\n2,30',
        "0,5\t-1\n2\t3,0E+01",
        "[[0.5\n  -1]\n [2 30]]",
        "0.5\n-1\n2\n30",
        "0.5 -1 2 30",
    ],
)
def test_numbers_as_people_save_them(run, text):
    assert run(text).json["outputs"][0]["values"] == [0.5, -1, 2, 30]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("1,500;2\n3;4", "line 1: 1,500 may be read in two ways"),
        ("0,5;1.5\n3;4", "line 1: 0,5 may be"),
        ("1,x\n1,2\n3,4", "line 1: 'x' is not a number"),
        ("N/A,N/A\n1,2\n3,4", "line 1: 'N/A' is not a number"),
        ("1,2\n#N/A,7\n3,4", "line 2: '#N/A' is not a number"),
        ("1,2\n3,4\nTotal,10", "line 3: 'Total' is not a number"),
        ("1,2,3\n4", "line 2: this row has 1 number(s), but the first has 3"),
        ("0,1\n2.0,3.5", "line 1: this may be a header"),
        ("a,b", "holds no numbers"),
        ("\n0,5 1,5", "line 2: 0,5 may be"),
        ('"1,200",3,4', "1,200 may be"),
        ("1,2\n3,,4", "line 2: a cell is empty"),
        (",1,2\n3,4", "line 1: a cell is empty"),
    ],
)
def test_what_could_be_misread_is_refused(run, text, phrase):
    run(text).assert_refused(phrase)


@pytest.mark.parametrize(
    ("shape", "table", "expected"),
    [
        (("n", 4), (3, 4), (3, 4)),
        (("n", "t"), (2, 3), (2, 3)),
        (("n", "t", 4), (3, 4), (1, 3, 4)),
        (("n", 2, 2), (3, 4), (3, 2, 2)),
        ((1, "t"), (5, 1), (1, 5)),
        ((1, 6), (2, 3), (1, 6)),
        (("n", 4), (1, 8), (2, 4)),
        ((), (1, 1), ()),
        (("n", 4), (4, 3), None),
        (("n", 4), (4, 5), None),
        (("n", 4), (2, 8), None),
        ((3, 4), (4, 3), None),
        ((1, "t"), (5, 2), None),
        (("n", "t", 1), (5, 2), None),
    ],
)
def test_rows_stay_rows(tmp_path, shape, table, expected):
    numbers = np.arange(1, 1 + np.prod(table))
    np.savetxt(path := tmp_path / "x.csv", numbers.reshape(table), delimiter=",")
    spec = TensorSpec("x", np.dtype("float32"), shape)
    if expected is None:
        with pytest.raises(InputError, match="row by row"):
            read_numbers(path, spec)
    else:
        np.testing.assert_array_equal(read_numbers(path, spec), numbers.reshape(expected), strict=False)
        assert read_numbers(path, spec).shape == expected


def test_a_heading_with_a_number_is_not_skipped_in_silence(run):
    assert "line 1: this is taken for a heading" in run("x,7\n1,2\n3,4").err
    assert not run("x1,x2\n1,2\n3,4").err
