"""deploy/helm against Kubernetes's own schemas, and its router's container as a process."""

import sys

import pytest
from certificates import Authority
from harness import BLOCK, CHAT, COMPLETIONS, cached, user
from kubernetes_validate.utils import ValidationError, validate
from manifests import EVERYTHING, SECRETS, STORE, Release, chart
from real_router import post, wait_until_heard

OLDEST, NEWEST = "1.30", "1.37"
CUSTOM_KINDS = {"PodMonitor", "ScaledObject"}  # No package has their schemas.


@pytest.mark.parametrize(("values", "version"), [({}, OLDEST), (EVERYTHING, NEWEST)])
def test_every_object_fits_its_schema(values, version):
    for (kind, _), found in (chart(**values) | STORE).items():
        if kind not in CUSTOM_KINDS:
            assert validate(found, version, strict=True) == version
        elif kind == "ScaledObject":
            target = {"scaleTargetRef": found["spec"]["scaleTargetRef"], "maxReplicas": 1}
            spec = found["spec"]["advanced"]["horizontalPodAutoscalerConfig"] | target
            made = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "spec": spec}
            validate(made, version, strict=True)


@pytest.mark.parametrize("fault", [{"readynessProbe": {}}, {"args": [8000]}, {"ports": [{}]}])
def test_a_misspelt_mistyped_or_missing_field_does_not(fault):
    found = chart()["StatefulSet", "kvkeep"]
    found["spec"]["template"]["spec"]["containers"][0] |= fault
    with pytest.raises(ValidationError):
        validate(found, NEWEST, strict=True)


def tls_secret(folder):
    authority = Authority(folder, "ours")
    certificate, key = authority.issue("pods", "DNS:localhost")
    files = {"tls.crt": certificate, "tls.key": key, "ca.crt": authority.file}
    return authority, {name: path.read_text() for name, path in files.items()}


@pytest.mark.parametrize(
    "is_private",
    [pytest.param(False, marks=pytest.mark.slow), True],
    ids=["default", "with TLS and tenants"],
)
def test_the_router_finds_a_chats_replica_and_valkey_outlives_that(tmp_path, is_private):
    authority, files = tls_secret(tmp_path)
    key = "key-of-a" if is_private else SECRETS["kvkeep"]["api-key"]
    values = EVERYTHING if is_private else {}
    with Release(tmp_path, SECRETS | {"tls": files}, **values) as release:
        release.start_valkey()
        replicas = [release.start_replica(number).as_caller(key) for number in range(2)]
        for replica in replicas:
            replica.address = "localhost", replica.address[1]
            replica.tls = authority.client() if is_private else None
        home = replicas[1]
        body = {"model": "test", "messages": user("My number is 1. " * 100), "max_tokens": 1}
        home.post(CHAT, **body)
        port, metrics_port = release.start_router(sys.executable)
        wait_until_heard(lambda probe: home.post(COMPLETIONS, **probe), port, key, metrics_port)

        assert post(port, "wrong", CHAT, body)[0] == 401
        before = replicas[0].wait_until_idle()["vllm:prompt_tokens_total"]
        assert [post(port, key, CHAT, body)[0] for _ in range(6)] == [200] * 6
        assert replicas[0].wait_until_idle()["vllm:prompt_tokens_total"] == before

        home.wait_until_written()
        home.kill()
        status, reply = post(port, key, CHAT, body)
        assert status == 200
        assert cached(reply) >= reply["usage"]["prompt_tokens"] - BLOCK > 500
