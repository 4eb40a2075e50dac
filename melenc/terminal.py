"""Text from files and file names, on a terminal."""


def printable(text: str) -> str:
    """One line, in which whatever a terminal would act on is escaped."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
