"""A private certificate authority, made with the `openssl` command."""

import ssl
import subprocess
from pathlib import Path

KEY = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"


def openssl(*words: object) -> None:
    subprocess.run(["openssl", *map(str, words)], check=True, capture_output=True)


class Authority:
    """`file` has its certificate. It is a root, unless `parent` vouches for it."""

    def __init__(self, folder: Path, name: str, parent: "Authority | None" = None) -> None:
        self.folder, self.name = folder, name
        extensions = ["basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign"]
        self.file, self._key = self._make(name, parent, extensions)

    def issue(self, name: str, hosts: str = "IP:127.0.0.1", *flags: str) -> tuple[Path, Path]:
        """The files of a certificate and its key, for a server or a client."""
        extensions = ["basicConstraints=CA:FALSE", f"subjectAltName={hosts}"]
        return self._make(f"{self.name}-{name}", self, extensions, *flags)

    def client(self, *own: Path) -> ssl.SSLContext:
        """One that trusts this authority, and shows a certificate if `own` has one and its key."""
        context = ssl.create_default_context(cafile=self.file)
        if own:
            context.load_cert_chain(own[0], own[1])
        return context

    def _make(
        self, name: str, signer: "Authority | None", extensions: list[str], *flags: str
    ) -> tuple[Path, Path]:
        file, key = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        words: list[object] = ["-subj", f"/CN={name}", "-out", file, "-keyout", key, *flags]
        words += ["-CA", signer.file, "-CAkey", signer._key] if signer else []
        openssl("req", "-x509", *KEY, *words, *(f"-addext={each}" for each in extensions))
        return file, key
