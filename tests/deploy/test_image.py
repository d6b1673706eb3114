"""Runs the Dockerfile's steps without a container engine: each stage is a folder, and this Python is the base."""

import fnmatch
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from support.command import cannstream, environment, metrics_url, winners
from support.stored import write_stored_capture

ROOT = Path(__file__).resolve().parents[2]


def is_sent_to_the_builder(path):
    """As in .dockerignore, the last pattern that matches a path or a folder above it decides."""
    sent = True
    for line in (ROOT / ".dockerignore").read_text().split():
        if any(fnmatch.fnmatchcase(str(each), line.removeprefix("!")) for each in (path, *path.parents[:-1])):
            sent = line.startswith("!")
    return sent


def copy_from_checkout(source, target):
    assert is_sent_to_the_builder(Path(source)), f".dockerignore leaves out {source}"

    def ignored(folder, names):
        return [name for name in names if not is_sent_to_the_builder(Path(folder, name).relative_to(ROOT))]

    if (ROOT / source).is_dir():
        shutil.copytree(ROOT / source, target, ignore=ignored)
    else:
        Path(target).mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / source, target)


def build(folder):
    """The last stage's root, its environment, and the instructions that only describe it."""
    root, stage, described = folder / "root", None, {}
    base = {name: value for name, value in environment().items() if not name.startswith(("PYTHON", "XDG_STATE"))}
    base["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
    text = (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", "")
    for instruction, written in re.findall(r"^(\w+) (.*)", text, re.MULTILINE):
        line = re.sub(r"(?<=[ =])/(?=opt|src|var)", f"{root}/", written)
        match instruction, line.split():
            case "FROM", words:
                # Every stage is built at one path, since a virtual environment knows where it is.
                if stage:
                    root.rename(folder / stage)
                root.mkdir()
                stage, variables = words[-1], dict(base)
            case "COPY", [flag, source, target] if flag.startswith("--from="):
                earlier = folder / flag.removeprefix("--from=") / Path(source).relative_to(root)
                shutil.copytree(earlier, target, symlinks=True)
            case "COPY", [*sources, target]:
                for source in sources:
                    copy_from_checkout(source, target)
            case "ENV", pairs:
                variables |= dict(pair.replace("$PATH", variables["PATH"]).split("=") for pair in pairs)
            case "RUN", _:
                # Only root can give a folder away.
                line = line.replace("-o 65532 -g 65532", "") if os.geteuid() else line
                done = subprocess.run(line, shell=True, cwd=root, env=variables, capture_output=True, text=True)
                assert done.returncode == 0, done.stdout + done.stderr
            case "ARG" | "USER" | "EXPOSE" | "ENTRYPOINT" | "CMD", _:
                described[instruction] = written
            case _:
                raise AssertionError(f"this test cannot yet run {instruction}")
    shutil.rmtree(folder / "build")
    return root, variables, described


def test_the_dockerfiles_steps_make_a_working_program(tmp_path):
    root, variables, described = build(tmp_path)
    assert described["USER"] == "65532:65532"
    entrypoint = json.loads(described["ENTRYPOINT"])
    assert shutil.which(entrypoint[0], path=variables["PATH"]) == f"{root}/opt/cannstream/bin/cannstream"
    files = set(root.rglob("*"))
    [package] = root.glob("opt/cannstream/lib/*/site-packages/cannstream")
    assert len(list(package.rglob("*.pyc"))) == len(list(package.rglob("*.py")))

    def run(*arguments):
        return subprocess.run(
            [*entrypoint, *arguments], cwd=root, env=variables, capture_output=True, check=True
        ).stdout

    assert b"replay" in run(*json.loads(described["CMD"]))
    capture = write_stored_capture(tmp_path / "profiles")
    events = winners(run("replay", capture))
    assert any(event["type"] == "task" for event in events)
    assert events == winners(cannstream("replay", capture).stdout)

    command = [*entrypoint, "run", "--watch", capture.parent, "--listen", "127.0.0.1:0", "--sink", os.devnull]
    with subprocess.Popen(command, cwd=root, env=variables, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            metrics_url(daemon)
        finally:
            daemon.terminate()
            daemon.communicate()
    assert daemon.returncode == 0
    written = set(root.rglob("*")) - files
    assert written
    assert all(path.is_relative_to(root / "var/lib/cannstream") for path in written)
