"""No Kubernetes runs here. The objects are checked, and the pods' commands are run on one host."""

import shutil
import socket

import pytest

from ..service.harness import PATIENCE, Process
from .conftest import DEPLOY, NODE, RAY_OPTIONS, client, total, wait_for_probe

yaml = pytest.importorskip("yaml")

OBJECTS = {item["kind"]: item for item in yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())}
CLUSTER = OBJECTS["RayCluster"]
GROUPS = [CLUSTER["spec"]["headGroupSpec"], *CLUSTER["spec"]["workerGroupSpecs"]]
POD = OBJECTS["Deployment"]["spec"]["template"]
(SERVICE,) = POD["spec"]["containers"]


def test_every_object_and_pod_template_fits_the_schema_of_kubernetes():
    schemas = pytest.importorskip("kubernetes_validate")
    pods = [{"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in GROUPS]
    plain = [item for item in OBJECTS.values() if item is not CLUSTER]
    checked = [schemas.validate(item, "1.33", strict=True) for item in [*plain, *pods]]
    assert len(checked) == 6


def test_selectors_and_ports_find_their_pods():
    labels = POD["metadata"]["labels"].items()
    assert OBJECTS["Service"]["spec"]["selector"].items() <= labels
    assert OBJECTS["Service"]["spec"]["ports"][0]["targetPort"] == SERVICE["ports"][0]["name"]
    fenced = OBJECTS["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"].items()
    for template in [POD, *(group["template"] for group in GROUPS)]:
        assert fenced <= template["metadata"]["labels"].items()


def ray_start(group, *arguments):
    """What the operator runs in a pod of this group."""
    cpus = group["template"]["spec"]["containers"][0]["resources"]["limits"]["cpu"]
    options = {"num-cpus": cpus, **group["rayStartParams"]}
    return " ".join(["ray start", *arguments, *(f"--{k}={v}" for k, v in options.items())])


@pytest.mark.timeout(5 * PATIENCE)
def test_the_pods_commands_and_configuration_bring_up_a_service_that_passes_its_probes(
    box, tmp_path
):
    def relocated(text):
        for mount in SERVICE["volumeMounts"]:
            text = text.replace(mount["mountPath"], str(tmp_path))
        return text.replace(f"{CLUSTER['metadata']['name']}-head-svc", NODE)

    (tmp_path / "service.toml").write_text(relocated(OBJECTS["ConfigMap"]["data"]["service.toml"]))
    (tmp_path / "token").write_text("t0ken")
    shutil.copy(DEPLOY / "example_worker.py", tmp_path)
    *shell, own = SERVICE["command"]
    nodes = [ray_start(GROUPS[0], "--head"), ray_start(GROUPS[1], f"--address={NODE}:6379")]
    script = " && ".join([*nodes, relocated(own)])
    command = [*box, *shell, script.replace("ray start", f"ray start {RAY_OPTIONS}")]
    port = SERVICE["ports"][0]["containerPort"]
    with Process(command, cwd=tmp_path) as pod, client(port) as kubelet:
        pod.line_with("listening", limit=3 * PATIENCE)  # Three nodes start first, one by one.
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            wait_for_probe(pod, kubelet, SERVICE[probe]["httpGet"]["path"])
        for group in GROUPS:
            probe = group["template"]["spec"]["containers"][0]["readinessProbe"]
            socket.create_connection((NODE, probe["tcpSocket"]["port"]), 5).close()
        with client(port, "t0ken") as http:
            assert total(http) == {"results": [6, 6]}
        pod.family()[0].terminate()
        assert pod.exit_status() == 0
