"""The labels that say whose a capture is. Those of Kubernetes are named as Ascend's npu-exporter names them."""

from collections.abc import Mapping

WELL_KNOWN = ("job", "rank", "namespace", "pod_name", "container_name")


def job_of(labels: Mapping[str, object]) -> str:
    """What tells one job from another, or nothing. Two namespaces may use one name."""
    job, namespace = labels.get("job"), labels.get("namespace")
    return f"{namespace}/{job}" if job and namespace else str(job or "")
