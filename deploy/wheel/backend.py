"""pip's build back end: scikit-build-core, with what makes its wheel need nothing else.

The wheel has the Python package, its extension, the whole program, and the libraries of both. It is
built with the toolchain of environment.yml, which is fetched into a temporary folder unless
CMAKE_PREFIX_PATH names it. If that names other copies of the libraries, scikit-build-core builds
the library alone against those.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from pathlib import Path

from scikit_build_core import build as scikit
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
)

import bundle
from toolchain import Toolchain

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

_REQUIRES = ["auditwheel>=6.8,<7", "py-rattler>=0.30,<0.31", "wheel>=0.45"]
# A prefix that has one of these by chance seldom has both.
_OWN_HEADERS = ["sodium/crypto_aead_aegis256.h", "tl/expected.hpp"]
# The compiled files are added afterwards. One extension is for Python 3.11, and one for all later.
_SOURCES_ONLY = {"wheel.cmake": "false", "wheel.platlib": "true", "wheel.py-api": "cp311"}

Settings = Mapping[str, str] | None


def _prefixes() -> list[Path]:
    paths = os.environ.get("CMAKE_PREFIX_PATH", "").split(os.pathsep)
    return [Path(path).resolve() for path in paths if path]


def _given_toolchain() -> Toolchain | None:
    return next(filter(Toolchain.is_complete, map(Toolchain, _prefixes())), None)


def _uses_own_libraries() -> bool:
    if not _prefixes() or _given_toolchain():
        return False
    folders = [prefix / "include" for prefix in (*_prefixes(), Path("/usr"))]
    return all(any((folder / header).exists() for folder in folders) for header in _OWN_HEADERS)


def _run_module(*arguments: str | Path, toolchain: Toolchain) -> None:
    path = f"{toolchain.prefix}/bin{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    subprocess.run([sys.executable, "-m", *arguments], env=os.environ | {"PATH": path}, check=True)


def _pack(build: Path, toolchain: Toolchain, scratch: Path) -> Path:
    """Makes the wheel from what was built."""
    sources = scratch / scikit.build_wheel(str(scratch), _SOURCES_ONLY)
    _run_module("wheel", "unpack", sources, "--dest", scratch / "tree", toolchain=toolchain)
    [tree] = (scratch / "tree").iterdir()
    bundle.add_files(build, toolchain, tree)
    _run_module("wheel", "pack", tree, "--dest-dir", scratch, toolchain=toolchain)
    # It bundles the extensions' libraries, under names of their own, and checks the whole.
    repair: list[str | Path] = ["--ldpaths", toolchain.prefix / "lib", "-w", scratch / "repaired"]
    _run_module("auditwheel", "repair", *repair, sources, toolchain=toolchain)
    [wheel] = (scratch / "repaired").iterdir()
    _run_module("wheel", "unpack", wheel, "--dest", scratch / "final", toolchain=toolchain)
    [tree] = (scratch / "final").iterdir()
    bundle.forget_toolchain(tree, toolchain)
    wheel.unlink()
    _run_module("wheel", "pack", tree, "--dest-dir", wheel.parent, toolchain=toolchain)
    [wheel] = wheel.parent.iterdir()
    return wheel


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    if _uses_own_libraries():
        return list(scikit.get_requires_for_build_wheel(config_settings))
    return _REQUIRES


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    """With no CMake, which is not there until the toolchain is."""
    return str(scikit.prepare_metadata_for_build_wheel(metadata_directory, _SOURCES_ONLY))


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    """Takes the settings `cmake.define.NAME`, and `build-dir`, which may be built already."""
    if _uses_own_libraries():
        return str(scikit.build_wheel(wheel_directory, config_settings))
    if sys.platform != "linux" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys.exit("kvkeep's wheel is for CPython with the GIL, on Linux")
    settings = dict(config_settings or {})
    kept_build = settings.pop("build-dir", None)
    defines = {name.removeprefix("cmake.define."): value for name, value in settings.items()}
    if unknown := sorted(settings.keys() & defines.keys()):
        sys.exit(f"kvkeep takes the settings build-dir and cmake.define.NAME, not {unknown[0]}")

    with tempfile.TemporaryDirectory(prefix="kvkeep-") as folder:
        scratch = Path(folder).resolve()
        build = Path(kept_build).resolve() if kept_build else scratch / "build"
        toolchain = _given_toolchain() or Toolchain.fetch(build / "toolchain")
        toolchain.build(build, defines)
        wheel = _pack(build, toolchain, scratch)
        shutil.copy(wheel, wheel_directory)
        return wheel.name
