"""The manual's commands for vLLM and SGLang, which need a GPU, as their own parsers read them."""

import argparse
import json
import re
import shlex
from pathlib import Path

import pytest
import sglang_imports  # noqa: F401
import vllm_cpu_shim  # noqa: F401
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.server_args import ServerArgs
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.kv_offload.tiering.factory import SecondaryTierFactory

from kvkeep._plugins.options import StoreOptions
from kvkeep.sglang import KvkeepStorage
from kvkeep.vllm import KvkeepTier

ROOT = Path(__file__).parents[2]


def arguments_of(program, page):
    (rest,) = re.findall(rf"^{program} (.*?)```", (ROOT / page).read_text(), re.M | re.S)
    return shlex.split(rest.replace("\\\n", ""))


@pytest.mark.parametrize("page", ["README.md", "docs/engines.md"])
def test_vllm_finds_the_tier(page):
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(arguments_of("vllm serve", page))
    (tier,) = args.kv_transfer_config.kv_connector_extra_config["secondary_tiers"]
    assert SecondaryTierFactory.get_tier_class(tier) is KvkeepTier
    del tier["type"], tier["module_path"]
    assert StoreOptions.parse(tier).disk_cache == "kv"


def test_sglang_finds_the_back_end():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    args = parser.parse_args(arguments_of("python -m sglang.launch_server", "docs/engines.md"))
    extra = json.loads(args.hicache_storage_backend_extra_config)
    names = [extra.pop(name) for name in ("module_path", "class_name", "backend_name")]
    assert StorageBackendFactory._load_backend_class(*names) is KvkeepStorage
    assert extra.pop("hicache_storage_pass_prefix_keys") is True
    assert StoreOptions.parse(extra).disk_cache == "kv"
