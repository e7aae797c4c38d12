"""Names of files and classes, which are the user's text and must stay text."""

_FORMULA_STARTS = ("=", "+", "-", "@")
_JOINERS = "\u200c\u200d"  # Invisible, but part of the spelling in Persian and Indic scripts.


def printable(text: str) -> str:
    """A control character could rewrite the terminal, or break a row."""
    return "".join(c if c.isprintable() or c in _JOINERS else ascii(c)[1:-1] for c in text)


def as_cell(text: str) -> str:
    """For a spreadsheet, which would run what looks like a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
