"""What pip installs in a bare environment of the system's Python, from the wheel and from git."""

import os
import re
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
from bench_mock import Mock
from example_engine import ROOT, run
from harness import CHAT, LLAMA, PATIENCE_S, Server, user, wait_for
from test_install import manual_example

SYSTEM_PYTHON = Path("/usr/bin/python3")
# What a bare system has: glibc, and the C++ runtime that apt itself needs.
SYSTEM_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s)\.so\.\d")
NETWORK_SETTINGS = re.compile(r"PIP_.*|SSL_CERT_.*|.*_proxy", re.IGNORECASE)

ROUND_TRIP = """
import sys, kvkeep
with kvkeep.Store(kvkeep.Tiers(store_socket=sys.argv[1], timeout_seconds=30)) as store:
    value, copy = bytes(range(256)) * 256, bytearray(65536)
    print(*(outcome.name for outcome in store.lookup(["key"]).result()))
    store.write(["key"], [value]).result()
    store.read(["key"], [copy]).result()
    print(copy == value)
"""


class Installation:
    def __init__(self, folder):
        self.folder = folder
        self.python, self.program = folder / "bin/python", folder / "bin/kvkeep"
        self.variables = {"PATH": "/usr/bin:/bin", "HOME": str(folder)}

    def run(self, *arguments, **variables):
        return subprocess.run(
            [self.program, *map(str, arguments)],
            env=self.variables | variables,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )

    def find(self, pattern):
        found = list(self.folder.glob(f"lib/python3*/site-packages/{pattern}"))
        assert found
        return found


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.slow)])
def bare(request, tmp_path_factory):
    if not SYSTEM_PYTHON.exists() or int(run(SYSTEM_PYTHON, "-V").split(".")[1]) < 11:
        pytest.skip(f"needs {SYSTEM_PYTHON} of 3.11 or later")
    installation = Installation(tmp_path_factory.mktemp("bare"))
    variables = {k: v for k, v in os.environ.items() if NETWORK_SETTINGS.fullmatch(k)}
    variables |= installation.variables
    if request.param == "git":
        run(SYSTEM_PYTHON, "-m", "venv", installation.folder)
        url = request.getfixturevalue("git_url")
        run(installation.python, "-m", "pip", "install", f"git+{url}", env=variables)
    else:
        # Another environment's pip saves the seconds of installing one.
        run(SYSTEM_PYTHON, "-m", "venv", "--without-pip", installation.folder)
        pip = [sys.executable, "-m", "pip", "--python", installation.python]
        run(*pip, "install", "--no-compile", *ROOT.glob("build/wheel/*.whl"), env=variables)
    return installation


def test_one_manylinux_wheel_serves_python_3_11_and_later_on_debian_12(bare):
    [record] = bare.find("kvkeep-*.dist-info/WHEEL")
    assert int(re.search(r"Tag: cp311-abi3-manylinux_2_(\d+)_", record.read_text())[1]) <= 36


def test_every_library_is_the_wheels_or_one_that_every_system_has(bare):
    for file in [*bare.find("kvkeep/*.so"), *bare.find("kvkeep/libexec/kvkeep")]:
        loaded = dict(re.findall(r"(\S+) => (\S+)", run("ldd", file, env=bare.variables)))
        outside = {name for name, path in loaded.items() if not path.startswith(str(bare.folder))}
        assert {name for name in outside if not SYSTEM_LIBRARIES.fullmatch(name)} == set()
        assert any(name.startswith("libsodium") for name in loaded)


@pytest.mark.parametrize("folder", ["kvkeep/libexec", "kvkeep.libs"])
def test_openssl_looks_in_no_folder_of_the_build(bare, folder):
    [library] = bare.find(f"{folder}/libcrypto*")
    folders = re.findall(rb'(?:OPENSSL|ENGINES|MODULES)DIR: "/([^/]*)', library.read_bytes())
    assert set(folders) == {b"nonexistent"}


def test_what_is_bundled_or_compiled_in_has_its_licence(bare):
    [folder] = bare.find("kvkeep-*.dist-info/licenses/bundled")
    listed = re.findall(r"^(\S+) \S+ \S+: ", (folder / "NOTICE").read_text(), re.MULTILINE)
    assert {"libsodium", "openssl", "libstdcxx", "llama.cpp", "nlohmann_json"} <= set(listed)
    assert all(any((folder / name).iterdir()) for name in listed)


def test_the_systemd_units_are_installed(bare):
    units = {path.name for path in (bare.folder / "share/kvkeep").iterdir()}
    assert units == {"kvkeep.service", "kvkeep-store.service"}


def test_every_module_compiles_and_the_manuals_example_runs(bare, tmp_path):
    run(bare.python, "-m", "compileall", "-q", *bare.find("kvkeep"))
    example = [bare.python, "-c", manual_example()]
    printed = [run(*example, cwd=tmp_path, env=bare.variables) for _ in range(2)]
    assert printed == ["0 tokens were cached\n", "96 tokens were cached\n"]


@pytest.mark.parametrize("command", ["store", "gate", "plan", "bench", "replay", "serve", "pull"])
def test_the_program_has_the_command(bare, command):
    done = bare.run(command, "--help")
    assert done.returncode == 0
    assert f"kvkeep {command}" in done.stdout


def test_the_store_keeps_a_value_and_gets_its_signals_directly(bare, tmp_path):
    path = tmp_path / "socket"
    command = [bare.program, "store", "--socket", path, "--port", "0", "--ram-cache", "16MiB"]
    with subprocess.Popen(command, env=bare.variables) as store:
        try:
            wait_for(lambda: path.exists() or store.poll() is not None)
            assert Path(f"/proc/{store.pid}/exe").resolve().parent.name == "libexec"
            client = [bare.python, "-c", ROUND_TRIP, path]
            printed = [run(*client, env=bare.variables).split() for _ in range(2)]
        finally:
            store.terminate()
    assert printed == [["ABSENT", "True"], ["OK", "True"]]
    assert store.returncode == 0


def test_serve_renders_a_chat_with_the_installed_python_and_package(bare):
    class InstalledServer(Server):
        def _command(self, model, flags):
            return [bare.program, *super()._command(model, flags)[1:]]

    # Users preload the first for other programs' sake, and it must not meet the program's own.
    with InstalledServer(env=bare.variables | {"LD_PRELOAD": "libstdc++.so.6"}) as server:
        reply = server.post(CHAT, messages=user("Hello"), max_tokens=3, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 3
        threads = Path(f"/proc/{server.process.pid}/task").iterdir()
        workers = "".join((thread / "children").read_text() for thread in threads).split()
        python, _, script, *_ = Path(f"/proc/{workers[0]}/cmdline").read_text().split("\0")
        assert Path(python).is_relative_to(bare.folder)
        assert Path(script).is_relative_to(bare.folder)
        server.stop()


def test_plan_reads_a_file_and_asks_the_hub_for_a_name(bare):
    assert "KV heads" in bare.run("plan", LLAMA).stdout
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{closed.getsockname()[1]}"
        done = bare.run("plan", "owner/name", HF_ENDPOINT=hub)
    assert f"cannot get owner/name from {hub}" in done.stderr


def test_https_is_checked_against_the_systems_certificates_or_those_named(bare, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=mock"]
    run(*request, "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Mock(tls=tls) as server:
        bench = ["bench", server.url, "--prefix-tokens", 8, "--output-tokens", 1, "--requests", 1]
        # With no file of certificates, it would fail before it saw the server's.
        assert "self-signed certificate" in bare.run(*bench).stderr
        assert bare.run(*bench, SSL_CERT_FILE=str(certificate)).returncode == 0
