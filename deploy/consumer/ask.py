"""Prints the answer to a question in a .sql file, from the database that load.py fills."""

import argparse
import sqlite3
import sys
from contextlib import closing
from pathlib import Path


def cell(value: object) -> str:
    text = "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
    # Names and labels come from jobs, and must not steer the terminal.
    return text if text.isprintable() else ascii(text)


def ask(path: Path, question: Path) -> None:
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
        answer = database.execute(question.read_text("utf-8-sig"))
        rows = [[column[0] for column in answer.description or ()], *([cell(value) for value in row] for row in answer)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", type=Path)
    parser.add_argument("question", type=Path)
    given = parser.parse_args()
    try:
        ask(given.database, given.question)
    except (OSError, UnicodeError, sqlite3.Error) as error:
        sys.exit(f"cannot answer {given.question} from {given.database}: {error}")
