"""The chart through real Helm, a real API server on loopback, and a stand-in for the kubelet."""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml

from support.daemon import Daemon
from support.kafka import free_port

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "helm" / "cannstream"
EXAMPLE_JOB = ROOT / "deploy" / "kubernetes" / "job.yaml"
START_SECONDS = 120


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"not on PATH: {', '.join(missing)}. .ci/run installs them")


def loaded():
    """Values that set everything."""
    return yaml.safe_load((ROOT / "tests" / "helm" / "loaded.yaml").read_text())


def _call(command, kubeconfig, given=None):
    """Never sees the user's own clusters."""
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": os.environ["PATH"], "HOME": home, "KUBECONFIG": str(kubeconfig)}
        return subprocess.run(
            list(map(str, command)), env=env, input=given, capture_output=True, text=True, timeout=START_SECONDS
        )


def output(result):
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def helm(*arguments, values=None, kubeconfig=os.devnull):
    if values is None:
        return _call(["helm", *arguments], kubeconfig)
    # Not PyYAML, which leaves the text 1e6 unquoted for Helm to take as a number.
    text = json.dumps(values, ensure_ascii=False).replace("\x7f", r"\u007f")
    return _call(["helm", *arguments, "--values", "-"], kubeconfig, text)


def render(values=None, release="cannstream", chart=CHART):
    """The objects, by kind and name."""
    text = output(helm("template", release, chart, "--namespace", "watchers", values=values))
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def settings(objects, name="cannstream"):
    return tomllib.loads(objects["ConfigMap", name]["data"]["settings.toml"])


class ApiServer:
    """kube-apiserver and etcd, with no controllers and no nodes."""

    def __init__(self, folder):
        self.folder, self.kubeconfig = folder, folder / "kubeconfig"
        self._processes = []

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes):
            process.kill()
            process.wait()

    def helm(self, *arguments, values=None):
        return helm(*arguments, values=values, kubeconfig=self.kubeconfig)

    def kubectl(self, *arguments, given=None):
        return _call(["kubectl", *arguments], self.kubeconfig, given and json.dumps(given))

    def objects(self, namespace, kinds):
        found = json.loads(output(self.kubectl("get", kinds, "--namespace", namespace, "--output", "json")))
        return {(each["kind"], each["metadata"]["name"]): each for each in found["items"]}

    def _start(self):
        folder, port, token = self.folder, free_port(), secrets.token_hex()
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        key, tokens, log = folder / "accounts.key", folder / "tokens.csv", folder / "log"
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        tokens.write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(yaml.safe_dump(config))
        programs = {
            "etcd": {
                "data-dir": folder / "etcd",
                "listen-client-urls": clients,
                "advertise-client-urls": clients,
                "listen-peer-urls": peers,
                "initial-advertise-peer-urls": peers,
                "initial-cluster": f"default={peers}",
            },
            "kube-apiserver": {
                "etcd-servers": clients,
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "secure-port": port,
                "endpoint-reconciler-type": "none",
                "cert-dir": folder,
                "token-auth-file": tokens,
                "authorization-mode": "RBAC",
                "service-cluster-ip-range": "10.0.0.0/24",
                "service-account-issuer": cluster["server"],
                "service-account-key-file": key,
                "service-account-signing-key-file": key,
                # No controller is there to make each namespace's default account.
                "disable-admission-plugins": "ServiceAccount",
            },
        }
        with log.open("ab") as file:
            for program, flags in programs.items():
                command = [program, *(f"--{flag}={value}" for flag, value in flags.items())]
                self._processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file))
        deadline = time.monotonic() + START_SECONDS
        while self.kubectl("get", "--raw", "/readyz").returncode:
            alive = all(process.poll() is None for process in self._processes)
            assert alive and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.5)


def why_no_pods():
    if os.geteuid():
        return "only root can start a process with a pod's user, capabilities and mounts"
    if missing := [name for name in ("unshare", "setpriv", "mount", "chroot") if not shutil.which(name)]:
        return f"not on PATH: {', '.join(missing)}"
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        return "this machine allows no mount namespace"
    return None


class Node:
    """Starts containers as a pod's spec says: arguments, variables, mounts, user, groups and capabilities.

    The image is this Python and the system's /usr. There is no seccomp profile, and the network is the machine's.
    """

    name = "npu-node-7"

    def __init__(self, folder, secrets=None):
        self.folder, self._secrets = folder, secrets or {}

    def path(self, host_path):
        return self.folder / "host" / host_path.lstrip("/")

    @contextmanager
    def pod(self, objects, kind="DaemonSet"):
        [spec] = (each["spec"]["template"]["spec"] for each in objects.values() if each["kind"] == kind)
        [container] = spec["containers"]
        for init in spec.get("initContainers", []):
            output(subprocess.run(self._command(objects, spec, init), capture_output=True, text=True))
        log = Path(tempfile.mkdtemp(dir=self.folder)) / "log"
        with ExitStack() as stack:
            file = stack.enter_context(log.open("wb"))
            process = subprocess.Popen(
                self._command(objects, spec, container), stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
            pod = Pod(process, log, container, lambda words: self._command(objects, spec, container | words))
            stack.callback(pod.kill)
            pod.until_passes("startupProbe")
            yield pod

    def _command(self, objects, spec, container):
        root = Path(tempfile.mkdtemp(dir=self.folder))
        root.chmod(0o755)
        security = container["securityContext"]
        volumes = {each["name"]: each for each in spec["volumes"]}
        image = {"/usr", "/bin", "/lib", "/lib64", sys.prefix, sys.base_prefix, str(ROOT / "daemon")}
        mounts = [(path, path, True) for path in sorted(image) if os.path.exists(path)]
        mounts += [(path, path, False) for path in ("/dev/null", "/dev/urandom")]
        for mount in container["volumeMounts"]:
            source = self._volume(objects, spec, volumes[mount["name"]])
            mounts.append((source, mount["mountPath"], mount.get("readOnly", False)))

        steps = [["umask", "022"], ["mount", "--bind", root, root], ["mkdir", root / "proc", root / "dev"]]
        steps.append(["mount", "--rbind", "/proc", root / "proc"])
        for source, path, read_only in mounts:
            target = f"{root}{path}"
            steps.append(["mkdir", "-p", target] if os.path.isdir(source) else ["touch", target])
            steps.append(["mount", "--bind", *(["--read-only"] if read_only else []), source, target])
        if security.get("readOnlyRootFilesystem"):
            steps.append(["mount", "-o", "remount,bind,ro", root])

        # As in a container runtime, capabilities are neither inheritable nor ambient.
        assert security["capabilities"]["drop"] == ["ALL"]
        added = "".join(f",+{name.lower()}" for name in security["capabilities"].get("add", []))
        groups = [spec["securityContext"]["fsGroup"], *spec["securityContext"].get("supplementalGroups", [])]
        privileges = [f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}", "--inh-caps=-all"]
        privileges += [f"--groups={','.join(map(str, groups))}", f"--bounding-set=-all{added}"]
        privileges += [] if security.get("allowPrivilegeEscalation", True) else ["--no-new-privs"]
        env = [f"PATH={Path(sys.executable).parent}:/usr/bin:/bin", "HOME=/"]
        env += [f"{name}={value}" for name, value in variables(container, {"spec.nodeName": self.name}).items()]
        words = [*container.get("command", ["cannstream"]), *container.get("args", [])]
        steps.append(["exec", "chroot", root, "env", "-i", *env, "setpriv", *privileges, *words])
        return ["unshare", "--mount", "sh", "-ec", "\n".join(shlex.join(map(str, step)) for step in steps)]

    def _volume(self, objects, spec, volume):
        if "hostPath" in volume:
            assert volume["hostPath"]["type"] == "DirectoryOrCreate"
            folder = self.path(volume["hostPath"]["path"])
            folder.mkdir(0o755, parents=True, exist_ok=True)
            return folder
        folder, files = Path(tempfile.mkdtemp(dir=self.folder)), {}
        folder.chmod(0o755)
        for source in volume["projected"]["sources"]:
            if secret := source.get("secret"):
                files |= {item["path"]: self._secrets[secret["name"]][item["key"]] for item in secret["items"]}
            else:
                files |= objects["ConfigMap", source["configMap"]["name"]]["data"]
        for name, text in files.items():
            (folder / name).write_text(text)
            (folder / name).chmod(volume["projected"]["defaultMode"])
            os.chown(folder / name, 0, spec["securityContext"]["fsGroup"])
        return folder


def variables(container, fields):
    """A container's environment, given the values of the pod's fields."""
    return {
        each["name"]: each["value"] if "value" in each else fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        for each in container.get("env", [])
    }


class Pod(Daemon):
    """A container that a `Node` has started."""

    def __init__(self, process, log, container, command_with):
        self.process, self._log, self._container, self._command_with = process, log, container, command_with
        self._ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        self.url = f"http://127.0.0.1:{self._ports['metrics']}"

    def ask(self, probe):
        """The status and text that one of the container's probes gets."""
        request = self._container[probe]["httpGet"]
        assert self._ports[request["port"]] == self._ports["metrics"]
        return self.probe(request["path"])

    def until_passes(self, probe):
        def passes():
            assert "metrics are at" in self.log()
            status, text = self.ask(probe)
            assert status == 200, text

        self.eventually(passes, pause=0.1)

    def execute(self, *words):
        """As `kubectl exec` would."""
        command = self._command_with({"command": words, "args": []})
        return subprocess.run(command, capture_output=True, text=True, timeout=START_SECONDS)

    def status(self):
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
