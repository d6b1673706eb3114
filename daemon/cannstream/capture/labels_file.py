"""Reads the labels that a job gives its own captures. The file is a tenant's text."""

from collections.abc import Collection
from contextlib import ExitStack

from cannstream.capture.discovery import Location
from cannstream.capture.folder import Folder

NAME = "cannstream.labels"
MAX_FILE_BYTES = 4096


def read_labels(location: Location, keys: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """From the nearest file at or above a capture, within its root. Also gives a line for each thing passed over."""
    try:
        data = _nearest(location)
    except OSError as error:
        return {}, [f"{NAME} cannot be read: {error.strerror}"]
    if len(data) > MAX_FILE_BYTES:
        return {}, [f"{NAME} has over {MAX_FILE_BYTES:,} bytes"]
    try:
        return parse(data.decode("utf-8-sig"), keys)
    except UnicodeDecodeError:
        return {}, [f"{NAME} is not UTF-8 text"]


def parse(text: str, keys: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Lines of `key=value`. A key with two values has neither."""
    spellings = {key.lower(): key for key in keys}
    values: dict[str, set[str]] = {}
    problems = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        written, equals, value = (part.strip() for part in line.partition("="))
        if not line or line.startswith("#"):
            continue
        if not equals:
            problems.append(f"line {number} of {NAME} is not KEY=VALUE")
        elif written.lower() not in spellings:
            problems.append(f"line {number} of {NAME} sets {written[:40]!r}, which a job may not set here")
        else:
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
            values.setdefault(spellings[written.lower()], set()).add(value[1:-1] if is_quoted else value)
    problems += [f"{NAME} gives {key} several values" for key, given in values.items() if len(given) > 1]
    return {key: value for key, (value, *others) in values.items() if value and not others}, problems


def _nearest(location: Location) -> bytes:
    with ExitStack() as stack:
        folders = [stack.enter_context(Folder.open(location.root))]
        for part in location.parts:
            folders.append(stack.enter_context(folders[-1].enter(part)))
        owners = (0, folders[-1].status().st_uid)
        for folder in reversed(folders):
            # In a folder that tenants share, one must not label the captures of another.
            if (status := folder.plain_file_status(NAME)) and status.st_uid in owners:
                return folder.read(NAME, MAX_FILE_BYTES + 1)
    return b""
