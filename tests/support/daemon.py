"""`cannstream run` in a process of its own, with its folders, for tests that watch it, stop it or kill it."""

import re
import subprocess
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

from support.command import COMMAND, environment
from support.scrapes import samples

PATIENCE_SECONDS = 90


class Daemon:
    """Watches `watched`, and sends to the file `out` unless given another sink. Its folders outlast `stop` and `kill`.

    As a context manager it starts, and is killed at the end.
    """

    def __init__(self, folder, *arguments, sink=None, env=None):
        folder = Path(folder)
        self.watched, self.state, self.out = folder / "watched", folder / "state", folder / "events"
        self.watched.mkdir(parents=True, exist_ok=True)
        self.arguments = ["--watch", self.watched, "--state-dir", self.state, "--listen", "127.0.0.1:0"]
        self.arguments += ["--sink", sink or self.out, *arguments]
        self.process = self.url = None
        self._env = env or {}
        # A file, because a pipe that nobody reads would fill up and stall the daemon.
        self._log = folder / "daemon.log"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Start, and wait until it serves at `url`. The port is new each time."""
        assert not self.running, "the daemon is already running"
        with self._log.open("ab") as log:
            earlier = log.tell()
            command = [*COMMAND, "run", *map(str, self.arguments)]
            self.process = subprocess.Popen(
                command, env=environment(**self._env), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

        def serves():
            found = re.search(rb"(http://\S+)/metrics", self._log.read_bytes()[earlier:])
            assert found, "it does not serve metrics"
            return found[1].decode()

        try:
            self.url = self.eventually(serves, pause=0.05)
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        """SIGTERM, after which it must exit with status 0."""
        self.process.terminate()
        assert self.process.wait(PATIENCE_SECONDS) == 0, self.log()

    def kill(self):
        """kill -9."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.kill()
        return self.start()

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def log(self):
        """Its standard error, over all starts."""
        return self._log.read_text(errors="replace")

    def sent(self):
        """The whole lines in `out` so far."""
        written = self.out.read_bytes() if self.out.exists() else b""
        return written[: written.rfind(b"\n") + 1]

    def scrape(self):
        with urlopen(f"{self.url}/metrics", timeout=PATIENCE_SECONDS) as answer:
            return answer.read()

    def metric(self, name, **labels):
        """The sum of the series of `cannstream_<name>` that have these labels."""
        named = (sample for sample in samples(self.scrape()) if sample.name == f"cannstream_{name}")
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def probe(self, path):
        """The status and the text of /readyz or /healthz."""
        try:
            answer = urlopen(self.url + path, timeout=PATIENCE_SECONDS)
        except HTTPError as error:
            answer = error
        with answer:
            return answer.status, answer.read().decode()

    def until_delivered(self, captures=1):
        """Wait until this many captures have finished, and the sink has acknowledged all."""

        def delivered():
            assert self.metric("captures", state="finished") == captures
            assert self.metric("sink_pending_bytes") == 0

        self.eventually(delivered)

    def eventually(self, assertion, seconds=PATIENCE_SECONDS, pause=0.3):
        """Call `assertion` until it passes, and return what it returns. The daemon must be running all the while."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                result = assertion()
            except AssertionError as error:
                if time.monotonic() > deadline:
                    error.add_note(f"Still so after {seconds} s. The daemon said:\n{self.log()[-3000:]}")
                    raise
            else:
                self._assert_running()
                return result
            self._assert_running()
            time.sleep(pause)

    def _assert_running(self):
        assert self.running, f"the daemon exited with status {self.process.returncode}:\n{self.log()[-3000:]}"
