"""Whose capture it is. What the operator says wins over what the job says."""

import logging
import os
from dataclasses import dataclass, replace

from cannstream.capture.discovery import Location
from cannstream.capture.info import CaptureInfo, number_in
from cannstream.capture.labels import read_labels
from cannstream.engine.options import EventOptions

log = logging.getLogger(__name__)

MAX_VALUE_LENGTH = 256
_LOGGED_PROBLEMS = 5


@dataclass(frozen=True, slots=True)
class Ownership:
    """Holds a capture's own labels, beside those of `--label`, and a line for each thing that was passed over."""

    labels: dict[str, str]
    problems: list[str]


def ownership(location: Location, info: CaptureInfo, options: EventOptions) -> Ownership:
    folders = [os.fsencode(part).decode(errors="replace") for part in location.parts]
    matches = (pattern.match(folders) for pattern in options.path_patterns)
    from_path = next(filter(None, matches), {})
    # Also where no pattern fits, or a job could claim any namespace by writing elsewhere.
    taken = {*options.labels, *(name for pattern in options.path_patterns for name in pattern.names)}
    if "job_id" in taken:
        taken.add("job")
    open_keys = [key for key in options.labels_file_keys if key not in taken]
    from_file, problems = read_labels(location, open_keys) if open_keys else ({}, [])
    if options.path_patterns and not from_path:
        problems.append("its path fits no --path-pattern")
    labels = {}
    for name, value in (from_file | from_path).items():
        if len(value) > MAX_VALUE_LENGTH or not value.isprintable():
            problems.append(f"its {name} has control characters, or over {MAX_VALUE_LENGTH} characters")
        elif name in ("job", "namespace") and "/" in value:
            problems.append(f"its {name} has a /, which is kept for parting a namespace from a job")
        elif name == "rank" and number_in(value) is None:
            problems.append(f"its rank {value!r} is not a number")
        else:
            labels[name] = str(number_in(value)) if name == "rank" else value
    if labels and info.rank is not None:
        labels.setdefault("rank", str(info.rank))
    return Ownership({name: value for name, value in sorted(labels.items()) if name not in options.labels}, problems)


def identified(location: Location, info: CaptureInfo, options: EventOptions) -> tuple[CaptureInfo, dict[str, str]]:
    """The capture's labels, and its facts with the rank filled in if only they give it."""
    found = ownership(location, info, options)
    if found.problems:
        log.warning("%s lacks labels: %s", location.path, "; ".join(found.problems[:_LOGGED_PROBLEMS]))
    return replace(info, rank=number_in(found.labels.get("rank"))) if info.rank is None else info, found.labels
