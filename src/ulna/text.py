"""Text from a file, and numbers, as people should see them."""

LONG_NAME = 80


def printable(text: str) -> str:
    """The text with line breaks, escape sequences and other invisible characters spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def abridged(name: str) -> str:
    """TFLite's converter names a tensor after all the operations that it has fused, with semicolons between."""
    return f"{name.partition(';')[0]};..." if ";" in name[1:] and len(name) > LONG_NAME else name


def rounded(number: float) -> str:
    """Three significant digits, without an exponent."""
    return (
        f"{number:,.0f}"
        if abs(number) >= 99.95
        else f"{number:.{3 - (abs(number) >= 0.9995) - (abs(number) >= 9.995)}f}"
    )


def as_count(number: float) -> str:
    """For example 12.5 M."""
    return _scaled(number, 1000, ("", " k", " M", " G", " T"))


def as_bytes(number: float) -> str:
    return _scaled(number, 1024, (" B", " KiB", " MiB", " GiB"))


def as_duration(milliseconds: float) -> str:
    return f"{rounded(milliseconds)} ms" if milliseconds >= 1 else f"{rounded(1e3 * milliseconds)} µs"


def _scaled(number: float, base: int, units: tuple[str, ...]) -> str:
    power = sum(number >= base**power for power in range(1, len(units)))
    return f"{rounded(number / base**power) if power else round(number)}{units[power]}"
