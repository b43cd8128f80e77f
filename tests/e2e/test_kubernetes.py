"""deploy/kubernetes.yml's containers, as processes on loopback. Kubernetes itself is not run."""

import itertools
import os
import re
from pathlib import Path

import pytest
import yaml
from harness import cached, pool, tokens
from valkey import Valkey

MANIFEST = Path(__file__).resolve().parents[2] / "deploy/kubernetes.yml"
OBJECTS = {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(MANIFEST.read_text())}
SECRET = {"api-key": "secret", "cache-key": "0123456789abcdef" * 4, "valkey-password": "f00d"}
PROMPT = tokens(1, 1001)


class Pod:
    """A workload's container, with its variables expanded as Kubernetes does."""

    def __init__(self, kind, name):
        self.spec = OBJECTS[kind, name]["spec"]["template"]["spec"]
        [self.container] = self.spec["containers"]
        self.variables = {}
        for entry in self.container["env"]:
            field = entry.get("valueFrom", {}).get("secretKeyRef", {}).get("key")
            self.variables[entry["name"]] = SECRET[field] if field else self.expand(entry["value"])
        self.arguments = [self.expand(word) for word in self.container["args"]]

    def expand(self, text):
        return re.sub(r"\$\((\w+)\)", lambda name: self.variables[name[1]], text)

    def mount(self, root):
        """Makes a folder for each volume, and returns them by their paths in the container."""
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        folders = {}
        for mount in self.container["volumeMounts"]:
            volume = volumes[mount["name"]]
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            folder = root.parent / claim if claim else root / mount["name"]
            folder.mkdir(parents=True, exist_ok=True)
            for item in volume.get("secret", {}).get("items", []):
                (folder / item["path"]).write_text(SECRET[item["key"]])
            folders[mount["mountPath"]] = str(folder)
        return folders


@pytest.fixture
def valkey():
    flags = Pod("StatefulSet", "kvkeep-valkey").arguments
    with Valkey(*flags, password=SECRET["valkey-password"]) as server:
        yield server


@pytest.fixture
def start_pod(serve, valkey, tmp_path):
    """Pods have nothing in common but what the manifest gives them."""
    roots = (tmp_path / f"pod{i}" for i in itertools.count())
    [port] = OBJECTS["Service", "kvkeep-valkey"]["spec"]["ports"]

    def start():
        pod, root = Pod("Deployment", "kvkeep"), next(roots)
        places = pod.mount(root) | {f"kvkeep-valkey:{port['port']}": f"127.0.0.1:{valkey.port}"}

        def here(text):
            return re.sub("|".join(places), lambda place: places[place[0]], text)

        variables = {name: here(value) for name, value in pod.variables.items()}
        variables |= {"HOME": str(root), "PATH": os.environ["PATH"]}
        # Of a repeated flag, the last counts.
        local = "--host", "127.0.0.1", "--port", 0, *pool(2048), "--cache-timeout", "1m"
        server = serve(*map(here, pod.arguments[2:]), *local, env=variables)
        return server.as_caller(SECRET["api-key"])

    return start


def test_its_flags_and_probes_work(start_pod):
    stranger = start_pod().as_caller("no key")
    assert stranger.get("/v1/models")[0] == 401
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        path = Pod("Deployment", "kvkeep").container[probe]["httpGet"]["path"]
        assert stranger.get(path)[0] == 200


def test_one_erasure_reaches_every_pod(start_pod):
    pods = [start_pod() for _ in range(3)]
    for number, pod in enumerate(pods):
        assert [cached(pod.complete(tokens(number, 101), 1)) for _ in range(2)] == [0, 96]
    assert pods[0].erase()[0] == 200
    for number, pod in enumerate(pods):
        assert cached(pod.complete(tokens(number, 101), 1)) == 0


def test_an_erasure_outlives_its_pod_while_valkey_is_away(start_pod, valkey):
    assert OBJECTS["PersistentVolumeClaim", "kvkeep-state"]["spec"]["accessModes"] == [
        "ReadWriteMany"
    ]
    first = start_pod()
    first.complete(PROMPT, 1)
    first.wait_until_written()
    assert cached(start_pod().complete(PROMPT, 1)) == 992
    valkey.call("SAVE")
    valkey.kill()
    assert first.erase()[0] == 202
    first.kill()
    valkey.restart()
    assert cached(start_pod().complete(PROMPT, 1)) == 0
