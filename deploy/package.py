"""Packs the built program as a conda package. `./dev package` runs it, in the toolchain."""

import argparse
import hashlib
import json
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIBRARIES = ["fmt", "libcurl", "libhiredis", "libhwy", "libsodium", "llama.cpp", "prometheus-cpp"]
LIBRARIES += ["icu", "openssl", "spdlog", "xxhash", "zeromq"]
HELPERS = ["python", "filelock", "gguf", "httpx", "huggingface_hub", "jinja2", "numpy", "tqdm"]
RUNTIMES = ["libgcc >=14", "libstdcxx >=14"]
LAUNCHER = """#!/bin/sh
prefix=$(dirname "$(dirname "$(readlink -f "$0")")")
export KVKEEP_PYTHON="${KVKEEP_PYTHON:-$prefix/bin/python}"
export KVKEEP_PYTHON_DIR="${KVKEEP_PYTHON_DIR:-$prefix/share/kvkeep}"
exec "$prefix/libexec/kvkeep" "$@"
"""


def requirements() -> list[str]:
    """The toolchain's own versions. llama.cpp's build is part of the numerics fingerprint."""
    records = (json.loads(path.read_text()) for path in Path(sys.prefix).glob("conda-meta/*.json"))
    installed = {record["name"]: record for record in records}
    pins = {name: f"{name} {installed[name]['version']}" for name in LIBRARIES + HELPERS}
    pins["llama.cpp"] += " " + installed["llama.cpp"]["build"]
    return [*pins.values(), *RUNTIMES]


def stage(program: Path, prefix: Path) -> None:
    unwanted = shutil.ignore_patterns("__pycache__", "*.so", "native")
    shutil.copytree(ROOT / "python", prefix / "share/kvkeep", ignore=unwanted)
    for unit in ROOT.glob("deploy/*.service"):
        shutil.copy(unit, prefix / "share/kvkeep")
    for folder in ("bin", "libexec"):
        (prefix / folder).mkdir()
    copy = shutil.copy(program, prefix / "libexec/kvkeep")
    subprocess.run(["patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", copy], check=True)
    (prefix / "bin/kvkeep").write_text(LAUNCHER)
    (prefix / "bin/kvkeep").chmod(0o755)


def describe(prefix: Path, version: str, depends: list[str]) -> None:
    paths = [
        {
            "_path": str(path.relative_to(prefix)),
            "path_type": "hardlink",
            "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
            "size_in_bytes": path.stat().st_size,
        }
        for path in sorted(prefix.rglob("*"))
        if path.is_file()
    ]
    index = {
        "name": "kvkeep",
        "version": version,
        "build": "0",
        "build_number": 0,
        "subdir": "linux-" + platform.machine().replace("x86_64", "64"),
        "license": "Apache-2.0",
        "depends": depends,
    }
    info = prefix / "info"
    (info / "licenses").mkdir(parents=True)
    shutil.copy(ROOT / "LICENSE", info / "licenses")
    (info / "index.json").write_text(json.dumps(index))
    (info / "paths.json").write_text(json.dumps({"paths": paths, "paths_version": 1}))
    (info / "files").write_text("".join(f"{path['_path']}\n" for path in paths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("folder", type=Path, help="for the package and its requirements.txt")
    flags = parser.parse_args()
    version = subprocess.check_output([flags.program, "--version"], text=True).split()[-1]
    depends = requirements()
    flags.folder.mkdir(parents=True, exist_ok=True)
    package = flags.folder / f"kvkeep-{version}-0.tar.bz2"
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(package, "w:bz2") as archive:
        prefix = Path(scratch)
        stage(flags.program, prefix)
        describe(prefix, version, depends)
        for entry in sorted(prefix.iterdir()):
            archive.add(entry, entry.name)
    (flags.folder / "requirements.txt").write_text("".join(f"{line}\n" for line in depends))
    print(package)


if __name__ == "__main__":
    main()
