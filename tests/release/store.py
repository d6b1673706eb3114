"""Makes the stored files. Run it only on the release that they are named for: `python -m release.store surface`."""

import re
import sys
import tempfile
from pathlib import Path

from release.surface import PARTS, STORED


def _lines(sentences):
    facts, subjects = {}, {}
    for sentence in dict.fromkeys(sentences):
        subject, fact = re.split(
            r" (?=(?:is|has|takes|repeats|requires|defaults|accepts|answers|may)\b)", sentence, maxsplit=1
        )
        facts.setdefault(subject, []).append(fact)
    for subject, own in facts.items():
        subjects.setdefault("; ".join(own), []).append(subject)
    return [f"{', '.join(alike)}: {shared}" for shared, alike in subjects.items()]


def surface(folder):
    sections = []
    for name, part in PARTS.items():
        (folder / name).mkdir()
        sections.append("\n".join([f"[{name}]", *_lines(part(folder / name))]))
    (STORED / "surface.txt").write_text("\n\n".join(sections) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"surface": surface}[sys.argv[1]](Path(scratch))
