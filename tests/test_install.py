"""The package works when installed away from the checkout. These tests fetch its dependencies with pip."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.command import environment
from support.shared import CORPUS, assert_matches, needs_shared

ROOT = Path(__file__).parents[1]
CASE = "real-910b-torch-add"


def call(*command, cwd):
    clean = {name: value for name, value in environment().items() if not name.startswith(("PYTHON", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=clean | {"GIT_CONFIG_GLOBAL": os.devnull}, capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()
    return result.stdout


def copy_of_the_work_tree(source):
    """So that what is tested is the work tree and not the last commit."""
    shutil.copytree(ROOT / "daemon", source / "daemon", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    return source


def wheel(source):
    # With no flag, `build` makes the wheel from the source archive, which checks that too.
    call(sys.executable, "-m", "build", cwd=source)
    [built] = source.glob("dist/*.whl")
    return built


def git_url(source):
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Test", cwd=source)
    return f"git+{source.as_uri()}"


@needs_shared
def test_installed_in_a_clean_environment(tmp_path):
    """From a wheel, and then from Git. The dependencies are installed once, so both must ask for the same."""
    programs = tmp_path / "venv" / "bin"
    call(sys.executable, "-m", "venv", "--without-pip", programs.parent, cwd=tmp_path)
    pip, descriptions = (sys.executable, "-m", "pip", "--python", programs / "python"), set()
    for package in (wheel, git_url):
        source = copy_of_the_work_tree(tmp_path / "source")
        call(*pip, "install", "--no-compile", package(source), cwd=tmp_path)
        shutil.rmtree(source)

        assert_matches(CASE, call(programs / "cannstream", "replay", CORPUS / CASE, cwd=tmp_path))
        assert b" delivered" in call(programs / "cannstream", "demo", "--seconds", "0.3", cwd=tmp_path)
        call(programs / "cannstream", "report", CORPUS / CASE, "--html", "page.html", cwd=tmp_path)
        page = (tmp_path / "page.html").read_text(encoding="utf-8")
        assert "plotly.js v" in page
        assert (ROOT / "daemon/cannstream/report/assets/report.js").read_text(encoding="utf-8") in page
        [metadata] = programs.parent.glob("lib/*/site-packages/cannstream-*/METADATA")
        descriptions.add(metadata.read_text())
        call(*pip, "uninstall", "--yes", "cannstream", cwd=tmp_path)
        assert not list(programs.parent.glob("lib/*/site-packages/cannstream/**/*.py"))
    assert len(descriptions) == 1
