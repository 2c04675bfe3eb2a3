from support.operator_page import PAGE, page


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "regenerate it: cd tests && uv run -m support.operator_page"
