"""The commands that `kvkeep plan` prints, as real SGLang reads them."""

import argparse
import json

import pytest
import sglang_imports  # noqa: F401
from plan_commands import Planned
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.server_args import ServerArgs

from kvkeep._plugins.options import StoreOptions
from kvkeep.sglang import KvkeepStorage


@pytest.fixture(scope="module")
def parse():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    return lambda *plan: parser.parse_args(Planned(*plan).command("sglang").words[2:])


def test_sglang_gets_the_planned_settings(parse):
    flags = "--gpu H100 --gpus 8 --tensor-parallel-size 4 --context 8192 --users 100"
    flags += " --weight-dtype fp8 --kv-cache-dtype fp8 --max-num-batched-tokens 4096"
    args = parse("llama-3.1-70b", *flags.split(), "--disk-cache-size", "1TiB")
    assert (args.model_path, args.quantization) == ("meta-llama/Llama-3.1-70B-Instruct", "fp8")
    assert (args.tp_size, args.context_length, args.max_running_requests) == (4, 8192, 50)
    assert (args.kv_cache_dtype, args.mem_fraction_static) == ("fp8_e4m3", 0.9)
    assert (args.page_size, args.chunked_prefill_size) == (64, 4096)
    assert (args.enable_hierarchical_cache, args.hicache_storage_backend) == (True, "dynamic")
    assert args.hicache_ratio > 1
    extra = json.loads(args.hicache_storage_backend_extra_config)
    names = [extra.pop(name) for name in ("module_path", "class_name", "backend_name")]
    assert StorageBackendFactory._load_backend_class(*names) is KvkeepStorage
    assert extra.pop("hicache_storage_pass_prefix_keys") is True
    assert StoreOptions.parse(extra).socket == "kv-store/store.sock"


def test_windows_get_a_pool_that_holds_the_planned_users(parse):
    flags = "--kv-cache-memory 40GiB --context 32768 --ram-cache 100GB --weight-dtype bf16"
    args = parse("gemma-3-27b", *flags.split())
    users, window_tokens = args.max_running_requests, args.max_total_tokens
    window_tokens *= args.swa_full_tokens_ratio
    assert args.max_total_tokens >= users * 32768
    assert window_tokens >= users * 1024
    assert 8192 * (10 * args.max_total_tokens + 52 * window_tokens) <= 40 << 30
    assert (args.hicache_size, args.dtype) == (100, "bfloat16")
