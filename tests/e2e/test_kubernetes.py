"""The containers of deploy/'s chart and manifest, as processes. Kubernetes itself is not run.

tests/engines/test_chart.py has what needs the router, or Kubernetes's schemas.
"""

import functools
import json
import os
import subprocess

import pytest
from harness import cached, tokens
from manifests import EVERYTHING, SECRETS, STORE, Pod, Release, chart, helm_template, relocate
from store_client import Client

PROMPT = tokens(1, 1001)


@pytest.fixture
def release(tmp_path):
    with Release(tmp_path) as started:
        started.valkey = started.start_valkey()
        yield started


def test_its_flags_and_probes_work(release):
    stranger = release.start_replica(0).as_caller("no key")
    assert stranger.get("/v1/models")[0] == 401
    container = Pod(release.objects["StatefulSet", "kvkeep"]).container
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert stranger.get(container[probe]["httpGet"]["path"])[0] == 200


def test_one_erasure_reaches_every_pod(release):
    pods = [release.start_replica(number) for number in range(3)]
    for number, pod in enumerate(pods):
        assert [cached(pod.complete(tokens(number, 101), 1)) for _ in range(2)] == [0, 96]
    assert pods[0].erase()[0] == 200
    for number, pod in enumerate(pods):
        assert cached(pod.complete(tokens(number, 101), 1)) == 0


def test_an_erasure_outlives_its_pod_while_valkey_is_away(release):
    claim = release.objects["PersistentVolumeClaim", "kvkeep-state"]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    first = release.start_replica(0)
    first.complete(PROMPT, 1)
    first.wait_until_written()
    assert cached(release.start_replica(1).complete(PROMPT, 1)) == 992
    save = ["valkey-cli", "-e", "-p", str(release.ports["kvkeep-valkey", 6379]), "SAVE"]
    assert subprocess.run(save, capture_output=True).returncode != 0
    login = {"REDISCLI_AUTH": SECRETS["kvkeep"]["valkey-password"]}
    subprocess.run(save, env=os.environ | login, check=True)
    release.valkey.kill()
    release.valkey.wait()
    assert first.erase()[0] == 202
    first.kill()
    release.start_valkey()
    assert cached(release.start_replica(2).complete(PROMPT, 1)) == 0


def test_valkey_refuses_a_password_that_is_empty_or_that_a_url_cannot_hold():
    pod = Pod(chart()["StatefulSet", "kvkeep-valkey"])
    for password in ("", "base/64=", 'a"b', "line\n"):
        variables = os.environ | {"VALKEY_PASSWORD": password}
        command = [*pod.command, "--port", "0"]  # With which it would not listen.
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 1
        assert "valkey-password must be" in done.stderr


def test_only_the_router_reaches_events_and_only_replicas_reach_valkey():
    objects = chart(**EVERYTHING)
    pods = {
        name: found["spec"]["template"]
        for (kind, name), found in objects.items()
        if kind in ("StatefulSet", "Deployment")
    }

    def selected(selector):
        wanted = selector["matchLabels"].items()
        return [name for name, pod in pods.items() if wanted <= pod["metadata"]["labels"].items()]

    callers = {}
    for policy in (found["spec"] for key, found in objects.items() if key[0] == "NetworkPolicy"):
        [name] = selected(policy["podSelector"])
        for rule in policy["ingress"]:
            peers = [
                selected(p["podSelector"]) if "podSelector" in p else p
                for p in rule.get("from", ["all"])
            ]
            callers |= {(name, port["port"]): peers for port in rule["ports"]}
    assert callers == {
        ("kvkeep", 8000): ["all"],
        ("kvkeep", 5557): [["kvkeep-router"]],
        ("kvkeep", 5558): [["kvkeep-router"]],
        ("kvkeep-valkey", 6379): [["kvkeep"]],
        ("kvkeep-router", 8000): EVERYTHING["router"]["allowFrom"],
    }

    for (kind, name), service in objects.items():
        if kind == "Service":
            selector = dict(service["spec"]["selector"])
            assert selector.pop("statefulset.kubernetes.io/pod-name", name) == name
            [target] = selected({"matchLabels": selector})
            ports = {
                p["name"]: p["containerPort"]
                for p in pods[target]["spec"]["containers"][0]["ports"]
            }
            assert all(ports[p["targetPort"]] == p["port"] for p in service["spec"]["ports"])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"replica": 2}, "replica"),
        ({"replicas": 0}, "replicas"),
        ({"modelsClaim": None}, "modelsClaim"),
        ({"tenantsSecret": "tenants"}, "needs router.allowFrom"),
        ({"extraArgs": ["--block-size=32"]}, "--block-size cannot be in extraArgs"),
        ({"extraArgs": ["--ssl-ca-certs", "ca.crt"]}, "--ssl-ca-certs cannot be in extraArgs"),
        ({"autoscaling": {"enabled": True}}, "needs podMonitor.enabled"),
        ({"ingress": {"host": "llm.example"}}, "needs ingress.tlsSecret"),
    ],
)
def test_values_that_cannot_work_or_are_not_safe_are_refused(values, cause):
    done = helm_template(values)
    assert done.returncode != 0
    assert cause in done.stderr


def test_an_engines_pod_finds_its_nodes_store_also_after_an_update(start_store, socket_path):
    node = socket_path.parent
    engine = Pod(STORE["Deployment", "vllm"])
    config = json.loads(engine.arguments[engine.arguments.index("--kv-transfer-config") + 1])
    [tier] = config["kv_connector_extra_config"]["secondary_tiers"]
    socket = relocate(tier["socket"], engine.mount(node / "engine"))

    def start(name):
        pod = Pod(STORE["DaemonSet", "kvkeep-store"])
        here = functools.partial(relocate, places=pod.mount(node / name))
        variables = {name: here(value) for name, value in pod.variables.items()}
        local = "--host", "127.0.0.1", "--port", 0, "--ram-cache", "4MiB"
        flags = *map(here, pod.arguments[1:]), *local, "--socket-group", os.getgid()
        store = start_store(*flags, env=variables)
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert store.get(pod.container[probe]["httpGet"]["path"])[0] == 200
        assert store.call("DELETE", "/v1/cache").result()[0] == 401
        return store

    old = start("old")
    with Client(socket) as client:
        assert all(client.put(["key"]))
        old.stop()
        start("new")
        client.wait_until_served()
        assert client.hits(["key"]) == 1


def test_the_stores_group_folders_and_memory_agree_with_its_flags():
    pod = Pod(STORE["DaemonSet", "kvkeep-store"])
    flags = dict(word.split("=") for word in pod.arguments[1:])
    user, group = (pod.spec["securityContext"][name] for name in ("runAsUser", "runAsGroup"))
    assert flags["--socket-group"] == str(group)
    assert group in Pod(STORE["Deployment", "vllm"]).spec["securityContext"]["supplementalGroups"]
    [init] = pod.spec["initContainers"]
    assert init["volumeMounts"] == pod.container["volumeMounts"]
    folders = [mount["mountPath"] for mount in init["volumeMounts"]]
    assert init["command"] == ["chown", f"{user}:{group}", *folders]
    assert flags["--port"] == str(pod.container["ports"][0]["containerPort"])
    limit = int(pod.container["resources"]["limits"]["memory"].removesuffix("Gi"))
    assert limit >= int(flags["--ram-cache"].removesuffix("GiB")) + 1
