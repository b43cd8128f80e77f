"""Adds to an unpacked wheel the extensions, the program, its libraries, licences and systemd units.

auditwheel cannot bundle the program's libraries. It never takes libstdc++, of which they need a
newer one than Debian 12 has. It would take MKL, which may not be altered. And conda's libraries
look for their configuration in the folder that they were installed in.
"""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

from toolchain import ROOT, Toolchain, library_names

# src/server/llama/runtime.cc stands in for them.
_UNUSED_BACKENDS = ["libggml-blas.so.0", "libggml-vulkan.so.0"]

# The program's libstdc++ and its symbol versions get private names, so that neither the loader nor
# auditwheel takes it for the system's. Names in an ELF file can change only to others as long.
_PRIVATE_NAMES = {
    b"libstdc++.so.6": b"libkvkc++.so.6",
    b"GLIBCXX_3.": b"KVKLCXX_3.",
    b"CXXABI_": b"KVKABI_",
}

_NOTICE = """kvkeep's wheel includes code of these conda-forge packages. The folders here have their
licences. Each package's recipe, which names its source, is in its archive under info/recipe.
A build with CUDA also includes NVIDIA's CUDA runtime, under the CUDA Toolkit's licence.

"""


def _needed(file: Path, toolchain: Toolchain) -> list[str]:
    patchelf = toolchain.prefix / "bin/patchelf"
    return subprocess.check_output([patchelf, "--print-needed", file], text=True).split()


def _copy_with_libraries(file: Path, folder: Path, toolchain: Toolchain) -> None:
    """Those that the toolchain lacks are glibc's."""
    copy = folder / file.name
    shutil.copyfile(file, copy)
    if file.name in ("kvkeep", "libstdc++.so.6"):
        # The note, from glibc's start-up file, demands x86-64-v2, which none of the code needs.
        strip = f"{platform.machine()}-conda-linux-gnu-strip"
        toolchain.run(strip, "--strip-debug", "--remove-section=.note.gnu.property", copy)
    for name in _needed(copy, toolchain):
        if name in _UNUSED_BACKENDS:
            toolchain.run("patchelf", "--remove-needed", name, copy)
        elif (toolchain.prefix / "lib" / name).exists() and not (folder / name).exists():
            _copy_with_libraries(toolchain.prefix / "lib" / name, folder, toolchain)


def _replace(content: bytes, replacements: dict[bytes, bytes]) -> bytes:
    for old, new in replacements.items():
        content = content.replace(old, new)
    return content


def _without_prefix(toolchain: Toolchain) -> dict[bytes, bytes]:
    """Whoever made a folder of the toolchain's name could have OpenSSL load code from it."""
    prefix = bytes(toolchain.prefix) + b"/"
    return {prefix: b"/nonexistent".ljust(len(prefix), b"/")[: len(prefix)]}


def forget_toolchain(tree: Path, toolchain: Toolchain) -> None:
    """For the libraries that auditwheel has added."""
    for file in tree.glob("kvkeep.libs/*"):
        file.write_bytes(_replace(file.read_bytes(), _without_prefix(toolchain)))


def _add_program(program: Path, folder: Path, toolchain: Toolchain) -> list[str]:
    """Returns the names of the libraries that came with it."""
    _copy_with_libraries(program, folder, toolchain)
    # Unlike a RUNPATH, it comes before LD_LIBRARY_PATH. conda's libraries have the same.
    toolchain.run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN", folder / program.name)
    replacements = _PRIVATE_NAMES | _without_prefix(toolchain)
    files = list(folder.iterdir())
    for file in files:
        content = file.read_bytes()
        file.unlink()
        private = folder / _replace(file.name.encode(), _PRIVATE_NAMES).decode()
        private.write_bytes(_replace(content, replacements))
        private.chmod(0o755)
    return [file.name for file in files if file.name != program.name]


def _add_licences(libraries: list[str], folder: Path, toolchain: Toolchain) -> None:
    """Of the packages that have the `libraries`, and of those that are compiled in."""
    files = {f"lib/{(toolchain.prefix / 'lib' / name).resolve().name}" for name in libraries}
    compiled_in = library_names()
    notice = _NOTICE
    for name, package in sorted(toolchain.packages().items()):
        if name not in compiled_in and files.isdisjoint(package["files"]):
            continue
        unpacked = Path(package["extracted_package_dir"])
        sources = [*unpacked.glob("info/licenses"), *unpacked.glob("share/licenses")]
        if not sources:
            sys.exit(f"{unpacked} has no licence of {name}: install {toolchain.prefix} again")
        shutil.copytree(sources[0], folder / name)
        notice += f"{name} {package['version']} {package['build']}: {package['license']}\n"
    (folder / "NOTICE").write_text(notice)


def add_files(build: Path, toolchain: Toolchain, tree: Path) -> None:
    for abi in ("abi3", "cpython-311-*"):
        [extension] = build.glob(f"python/native/_native.{abi}.so")
        shutil.copy(extension, tree / "kvkeep")
    folder = tree / "kvkeep/libexec"
    folder.mkdir()
    libraries = _add_program(build / "kvkeep", folder, toolchain)
    [metadata] = tree.glob("*.dist-info")
    _add_licences(libraries, metadata / "licenses/bundled", toolchain)
    shared = metadata.with_suffix(".data") / "data/share/kvkeep"  # Below the environment's root.
    shared.mkdir(parents=True)
    for unit in ROOT.glob("deploy/*.service"):
        shutil.copy(unit, shared)
