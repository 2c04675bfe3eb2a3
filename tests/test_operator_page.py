from operator_page import PAGE, page


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "regenerate it: uv run tests/operator_page.py"
