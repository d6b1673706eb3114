"""Names and numbers in lines for people."""


def printable(text: str) -> str:
    """The text, with escapes in place of control characters, line separators and undecodable bytes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"
