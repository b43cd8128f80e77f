"""deploy/'s chart and manifest, and their containers as processes on loopback."""

import contextlib
import functools
import itertools
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import yaml
from harness import Server, pool, wait_for
from valkey import HOST

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
SECRETS = {
    "kvkeep": {"api-key": "secret", "cache-key": "0123456789abcdef" * 4, "valkey-password": "f00d"},
    "kvkeep-store": {"api-key": "secret"},
    "tenants": {
        "tenants.json": json.dumps(
            {"tenants": [{"name": "a", "api_key": "key-of-a", "kv_events": True}]}
        )
    },
}
EVERYTHING = {
    "tlsSecret": "tls",
    "tenantsSecret": "tenants",
    "state": {"storageClass": "shared"},
    "router": {"allowFrom": [{"namespaceSelector": {"matchLabels": {"name": "ingress"}}}]},
    "ingress": {"host": "llm.example", "className": "nginx", "tlsSecret": "public"},
    "podMonitor": {"enabled": True},
    "autoscaling": {"enabled": True},
}


def by_kind_and_name(text):
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


STORE = by_kind_and_name((DEPLOY / "kubernetes-store.yml").read_text())


def helm_template(values, release="kvkeep"):
    command = ["helm", "template", release, DEPLOY / "helm", "--namespace", "llm", "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def chart(**values):
    done = helm_template(values)
    assert done.returncode == 0, done.stderr
    return by_kind_and_name(done.stdout)


def relocate(text, places):
    return re.sub("|".join(map(re.escape, places)), lambda place: places[place[0]], text)


class Pod:
    """A workload's container, with its variables expanded as Kubernetes does."""

    def __init__(self, workload, secrets=SECRETS):
        self.spec, self.secrets = workload["spec"]["template"]["spec"], secrets
        [self.container] = self.spec["containers"]
        self.variables = {}
        for entry in self.container.get("env", []):
            source = entry.get("valueFrom", {}).get("secretKeyRef")
            self.variables[entry["name"]] = (
                secrets[source["name"]][source["key"]] if source else self.expand(entry["value"])
            )
        self.command = [self.expand(word) for word in self.container.get("command", [])]
        self.arguments = [self.expand(word) for word in self.container["args"]]

    def expand(self, text):
        return re.sub(r"\$\((\w+)\)", lambda name: self.variables[name[1]], text)

    def mount(self, root):
        """Makes a folder for each volume, and returns them by their paths in the container."""
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", [])}
        folders = {}
        for mount in self.container.get("volumeMounts", []):
            volume = volumes[mount["name"]]
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            shared = claim or volume.get("hostPath", {}).get("path", "").replace("/", "-")
            folder = root.parent / shared if shared else root / mount["name"]
            folder.mkdir(parents=True, exist_ok=True)
            if secret := volume.get("secret"):
                files = self.secrets[secret["secretName"]]
                for item in secret.get("items", [{"key": key, "path": key} for key in files]):
                    (folder / item["path"]).write_text(files[item["key"]])
            folders[mount["mountPath"]] = str(folder)
        return folders


class Release(contextlib.ExitStack):
    """The chart's pods, which have nothing in common but what it gives them.

    Each port of a Service becomes a free one of `localhost`.
    """

    def __init__(self, folder, secrets=SECRETS, **values):
        super().__init__()
        self.objects, self.secrets = chart(**values), secrets
        self.roots = (folder / f"pod{i}" for i in itertools.count())
        self.ports = {
            (name, port["port"]): self._reserve_port()
            for (kind, name), service in self.objects.items()
            if kind == "Service"
            for port in service["spec"]["ports"]
        }
        self.addresses = {f"{n}:{port}": f"localhost:{at}" for (n, port), at in self.ports.items()}

    def _reserve_port(self):
        """A pod can listen on it, also after a restart, but the kernel gives it to nobody else."""
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        return holder.getsockname()[1]

    def _place(self, kind, name, own_places):
        """Its command, its arguments and its variables, as they must be here."""
        pod, root = Pod(self.objects[kind, name], self.secrets), next(self.roots)
        root.mkdir()
        here = functools.partial(relocate, places=pod.mount(root) | self.addresses | own_places)
        variables = {name: here(value) for name, value in pod.variables.items()}
        variables |= {"PATH": os.environ["PATH"]}
        return pod.command, list(map(here, pod.arguments)), variables

    def _start(self, command, variables, port):
        log = next(self.roots).with_suffix(".log")
        with log.open("w") as output:
            process = subprocess.Popen(
                command, env=variables, cwd=log.parent, stdout=output, stderr=output
            )
        self.enter_context(process)
        self.callback(process.kill)
        wait_for(lambda: process.poll() is not None or accepts(port))
        assert process.poll() is None, log.read_text()
        return process

    def start_valkey(self):
        port = self.ports["kvkeep-valkey", 6379]
        command, words, variables = self._place("StatefulSet", "kvkeep-valkey", {"6379": str(port)})
        return self._start([*command, *words, "--bind", HOST], variables, port)

    def start_replica(self, number, **options):
        ports = {port: self.ports[f"kvkeep-{number}", port] for port in (5557, 5558, 8000)}
        places = {f"*:{port}": f"*:{here}" for port, here in ports.items()}
        _, words, variables = self._place("StatefulSet", "kvkeep", places)
        # Of a repeated flag, the last counts.
        local = "--host", HOST, "--port", ports[8000], *pool(2048), "--cache-timeout", "1m"
        server = self.enter_context(Server(*words[2:], *local, env=variables, **options))
        return server.as_caller(SECRETS["kvkeep"]["api-key"])

    def start_router(self, python):
        """Returns its port, and that of its metrics."""
        port, metrics_port = self.ports["kvkeep", 8000], self._reserve_port()
        command, words, variables = self._place("Deployment", "kvkeep-router", {})
        local = "--host", HOST, "--port", str(port), "--prometheus-port", str(metrics_port)
        self._start([python, *command[1:], *words, *local], variables, port)
        return port, metrics_port


def accepts(port):
    with contextlib.suppress(OSError), socket.create_connection((HOST, port)):
        return True
    return False
