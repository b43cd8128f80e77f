"""Other people's programs run here, so the tests need a network of their own, with only loopback.
`./dev test-clients` makes one. In it, the port that docs/use-with.md names is always free."""

import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
# Last, since tests/e2e has a module `agents`, and so has OpenAI's SDK.
sys.path += [str(TESTS / "e2e"), str(TESTS / "manual")]

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

# Otherwise it downloads its table of prices when it is imported.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"


@pytest.fixture(autouse=True, scope="session")
def private_network(tmp_path_factory):
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "this network leads somewhere; run ./dev test-clients"
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        for variable in "HOME", "KVKEEP_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME":
            patch.setenv(variable, str(tmp_path_factory.mktemp("home")))
        yield
