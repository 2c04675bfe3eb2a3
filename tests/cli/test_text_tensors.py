import pytest

from support.command_line import ulna_command, write_echo
from support.tflite_files import Tensor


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
    ],
)
def test_numbers_as_people_save_them(run, text):
    assert run(text).json["outputs"][0]["values"] == [0.5, -1, 2, 30]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("0,5;1,5", "line 1: 0,5 may be one number or two"),
        ("\n0,5 1,5", "line 2: 0,5 may be"),
        ('"1,200",3,4', '"1,200" may be'),
        ("1,2\n3,,4", "line 2: a cell is empty"),
        (",1,2\n3,4", "line 1: a cell is empty"),
    ],
)
def test_what_could_be_misread_is_refused(run, text, phrase):
    run(text).assert_refused(phrase)
