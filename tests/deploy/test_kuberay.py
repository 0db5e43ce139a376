"""No Kubernetes runs here. The objects are checked, and the pods' commands are run on one host."""

import re
import shlex
import shutil
import socket

import pytest

from tests.deploy.conftest import (
    DEPLOY,
    NODE,
    RAY_OPTIONS,
    answers_over_ipv6,
    client,
    ray_refuses_strangers,
    total,
    wait_for_probe,
)
from tests.service.harness import PATIENCE, Process

yaml = pytest.importorskip("yaml")

TEXT = (DEPLOY / "kuberay.yaml").read_text()
OBJECTS = {item["kind"]: item for item in yaml.safe_load_all(TEXT)}
#: What the command at the top of the file makes.
SECRETS = {
    re.search(r"create secret generic (\S+)", TEXT)[1]: {
        key: f"secret-{key}" for key in re.findall(r"--from-file=([\w-]+)=", TEXT)
    }
}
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


def inside(container, *command):
    """A shell line that runs `command` with the container's variables, and no other pod's."""

    def value(entry):
        source = entry.get("valueFrom", {}).get("secretKeyRef")
        return SECRETS[source["name"]][source["key"]] if source else entry["value"]

    variables = [f"{entry['name']}={value(entry)}" for entry in container.get("env", ())]
    return shlex.join(["env", *variables, *command])


def ray_start(group, *arguments):
    """What the operator runs in a pod of this group."""
    (container,) = group["template"]["spec"]["containers"]
    options = {"num-cpus": container["resources"]["limits"]["cpu"], **group["rayStartParams"]}
    flags = (f"--{name}={value}" for name, value in options.items())
    return inside(container, "ray", "start", *arguments, *flags)


def wait_for_head(group):
    """What the operator's init container runs, with the variables of the pod's own container."""
    (container,) = group["template"]["spec"]["containers"]
    return inside(container, "ray", "health-check", f"--address={NODE}:6379")


@pytest.mark.timeout(5 * PATIENCE)
@pytest.mark.long
def test_the_pods_commands_and_configuration_bring_up_a_service_that_passes_its_probes(
    box, tmp_path
):
    def relocated(text):
        for mount in SERVICE["volumeMounts"]:
            text = text.replace(mount["mountPath"], str(tmp_path))
        return text.replace(f"{CLUSTER['metadata']['name']}-head-svc", NODE)

    (tmp_path / "service.toml").write_text(relocated(OBJECTS["ConfigMap"]["data"]["service.toml"]))
    (secret,) = (volume["secret"] for volume in POD["spec"]["volumes"] if "secret" in volume)
    for item in secret["items"]:
        (tmp_path / item["path"]).write_text(SECRETS[secret["secretName"]][item["key"]])
    shutil.copy(DEPLOY / "example_worker.py", tmp_path)
    head, workers = GROUPS
    pods = [
        ray_start(head, "--head"),
        wait_for_head(workers),
        ray_start(workers, f"--address={NODE}:6379"),
        f"exec {inside(SERVICE, *map(relocated, SERVICE['command']))}",
    ]
    command = [*box, "sh", "-c", " && ".join(pods).replace("ray start", f"ray start {RAY_OPTIONS}")]
    port = SERVICE["ports"][0]["containerPort"]
    with Process(command, cwd=tmp_path) as pod, client(port) as kubelet:
        pod.line_with("listening", limit=3 * PATIENCE)  # Three nodes start first, one by one.
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            wait_for_probe(pod, kubelet, SERVICE[probe]["httpGet"]["path"])
        for group in GROUPS:
            probe = group["template"]["spec"]["containers"][0]["readinessProbe"]
            socket.create_connection((NODE, probe["tcpSocket"]["port"]), 5).close()
        assert answers_over_ipv6(port)
        assert ray_refuses_strangers(box, f"{NODE}:6379")
        with client(port, "secret-token") as http:
            assert total(http) == {"results": [6, 6]}
        pod.family()[0].terminate()
        assert pod.exit_status() == 0
