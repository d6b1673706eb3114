"""Installs and upgrades against a real kube-apiserver and etcd."""

import shutil

import pytest
import yaml

from support.kubernetes import CHART, EXAMPLE_JOB, ApiServer, loaded, needs, output, settings

pytestmark = needs("helm", "kube-apiserver", "etcd", "kubectl", "openssl")

BUILT_IN = "daemonsets,deployments,services,configmaps,networkpolicies"
OPERATOR_KINDS = ("ServiceMonitor", "PrometheusRule")
ALL = f"{BUILT_IN},servicemonitors,prometheusrules"
DAEMON, CLUSTER = ("DaemonSet", "cannstream"), ("Deployment", "cannstream-cluster")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("apiserver")) as server:
        yield server


def add_operator_kinds(server):
    for kind in OPERATOR_KINDS:
        plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.monitoring.coreos.com"},
            "spec": {
                "group": "monitoring.coreos.com",
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
            },
        }
        output(server.kubectl("create", "--filename", "-", given=definition))
    output(server.kubectl("wait", "--for", "condition=Established", "crd", "--all"))


def deploy(server, namespace, values, chart=CHART, kinds=ALL):
    flags = ["--install", "--reset-values", "--namespace", namespace, "--create-namespace"]
    result = server.helm("upgrade", "cannstream", chart, *flags, values=values)
    output(result)
    assert "warning" not in result.stderr.lower()
    return server.objects(namespace, kinds)


def rollouts(objects):
    """A workload's generation rises whenever its spec changes."""
    return [objects[each]["metadata"]["generation"] for each in (DAEMON, CLUSTER)]


def admit(server, namespace, workload):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": workload["spec"]["template"]["spec"]}
    return server.kubectl("create", "--dry-run=server", "--namespace", namespace, "--filename", "-", given=pod)


def test_install_and_upgrade(server, tmp_path):
    """One story, since the server is bare only until the operator's kinds are added."""
    plain = deploy(server, "plain", {}, kinds=BUILT_IN)
    assert {kind for kind, _ in plain} == {"DaemonSet", "Service", "ConfigMap"}
    output(admit(server, "plain", plain[DAEMON]))

    add_operator_kinds(server)
    upgraded = deploy(server, "plain", {})
    assert {kind for kind, _ in upgraded} >= set(OPERATOR_KINDS)
    assert upgraded[DAEMON]["spec"] == plain[DAEMON]["spec"]

    values = loaded()
    full = deploy(server, "full", values)
    assert {kind for kind, _ in full} >= {*OPERATOR_KINDS, "Deployment", "NetworkPolicy"}
    assert settings(full)["watch"] == values["watch"]
    assert full["PrometheusRule", "cannstream"]["spec"] == yaml.safe_load((CHART / "files/rules.yaml").read_text())
    assert ("ConfigMap", "cannstream-dashboard-job") in server.objects("default", "configmaps")
    output(admit(server, "full", full[DAEMON]))

    # Neither a new chart nor a value that is no setting restarts a pod.
    newer = shutil.copytree(CHART, tmp_path / "newer")
    about = yaml.safe_load((newer / "Chart.yaml").read_text())
    (newer / "Chart.yaml").write_text(yaml.safe_dump(about | {"version": "99.0.0", "appVersion": "99.0.0"}))
    values["serviceMonitor"]["interval"] = "1m"
    assert rollouts(deploy(server, "full", values, newer)) == [1, 1]
    values["settings"]["poll_ms"] = 200
    assert rollouts(deploy(server, "full", values)) == [2, 1]
    values["cluster"]["settings"]["hang_seconds"] = 90
    assert rollouts(deploy(server, "full", values)) == [2, 2]

    # The server would refuse this if any value changed a selector.
    assert CLUSTER not in deploy(server, "full", {})

    output(server.kubectl("label", "namespace", "full", "pod-security.kubernetes.io/enforce=restricted"))
    output(admit(server, "full", full[CLUSTER]))
    assert "hostPath" in admit(server, "full", full[DAEMON]).stderr

    output(server.kubectl("create", "--validate=strict", "--namespace", "plain", "--filename", EXAMPLE_JOB))
    job = server.objects("plain", "jobs")["Job", "train"]
    assert job["spec"]["template"]["metadata"]["labels"]["job-name"] == "train"

    output(server.helm("uninstall", "cannstream", "--namespace", "plain"))
    assert not server.objects("plain", ALL)
