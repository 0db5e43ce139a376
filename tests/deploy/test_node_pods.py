"""No Kubernetes runs here. Each pod's command runs with what its controller would give it."""

import contextlib
import re
import shutil

import pytest

from tests.deploy.conftest import DEPLOY, NODE, client, total, wait_for_probe
from tests.service.harness import Process

yaml = pytest.importorskip("yaml")


def objects(name):
    return {item["kind"]: item for item in yaml.safe_load_all((DEPLOY / name).read_text())}


TRAINER = objects("trainjob.yaml")["TrainJob"]["spec"]["trainer"]
SERVING = objects("leaderworkerset.yaml")
GROUP = SERVING["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
TEMPLATES = [GROUP["leaderTemplate"], GROUP["workerTemplate"]]


@pytest.fixture
def pod(box, tmp_path):
    """Has the files that the image has, and a home of its own."""
    for name in re.search(r"COPY (deploy/.*) \./", (DEPLOY / "Dockerfile").read_text())[1].split():
        shutil.copy(DEPLOY.parent / name, tmp_path)

    def pod(file, container, **given):
        for entry in container["env"]:
            secret = entry["valueFrom"]["secretKeyRef"]
            made = rf"secret generic {secret['name']} [^@]*--from-file={secret['key']}="
            assert re.search(made, (DEPLOY / file).read_text())
            given[entry["name"]] = f"secret-{secret['key']}\n"
        words = [
            re.sub(r"\$\((\w+)\)", lambda m: str(given[m[1]]), w) for w in container["command"]
        ]
        for mount in container.get("volumeMounts", ()):
            words = [word.replace(mount["mountPath"], str(tmp_path)) for word in words]
        variables = [f"{name}={value}" for name, value in {**given, "HOME": "/absent"}.items()]
        return stack.enter_context(Process([*box, *variables, *words], cwd=tmp_path))

    with contextlib.ExitStack() as stack:
        yield pod


def test_the_pod_templates_and_plain_objects_fit_the_schema_of_kubernetes():
    schemas = pytest.importorskip("kubernetes_validate")
    pods = [{"apiVersion": "v1", "kind": "Pod", **template} for template in TEMPLATES]
    plain = [SERVING["Service"], SERVING["NetworkPolicy"]]
    assert len([schemas.validate(item, "1.33", strict=True) for item in [*plain, *pods]]) == 4
    selector = SERVING["Service"]["spec"]["selector"].items()
    assert [selector <= each["metadata"]["labels"].items() for each in TEMPLATES] == [True, False]


@pytest.mark.long
def test_a_train_jobs_pods_form_one_group(pod):
    pet = {"PET_NNODES": TRAINER["numNodes"], "PET_NPROC_PER_NODE": TRAINER["numProcPerNode"]}
    pet |= {"PET_MASTER_ADDR": NODE, "PET_MASTER_PORT": 29500}
    pods = [pod("trainjob.yaml", TRAINER, PET_NODE_RANK=index, **pet) for index in (1, 0)]
    assert [each.exit_status() for each in pods] == [0, 0]
    assert [each.output.count("is one of 4") for each in pods] == [2, 2]


@pytest.mark.long
def test_a_leader_and_its_worker_serve_and_stop_together(pod, tmp_path):
    (tmp_path / "token").write_text("secret-token")
    lws = {"LWS_LEADER_ADDRESS": NODE, "LWS_GROUP_SIZE": GROUP["size"]}
    containers = [template["spec"]["containers"][0] for template in TEMPLATES]
    leader, worker = (
        pod("leaderworkerset.yaml", container, LWS_WORKER_INDEX=index, **lws)
        for index, container in enumerate(containers)
    )
    with client(containers[0]["ports"][0]["containerPort"], "secret-token") as http:
        for probe in ("livenessProbe", "readinessProbe"):
            wait_for_probe(leader, http, containers[0][probe]["httpGet"]["path"])
        assert total(http) == {"results": [6, 6]}
    assert "coord-rank1" in [process.name() for process in worker.family()]
    worker.family()[0].terminate()
    assert (leader.exit_status(), worker.exit_status()) == (0, 0)
