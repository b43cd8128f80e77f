"""A storage back end for SGLang's hierarchical cache, which loads it by these names:

    --enable-hierarchical-cache --hicache-storage-backend dynamic
    --hicache-storage-backend-extra-config '{"backend_name": "kvkeep",
        "module_path": "kvkeep.sglang", "class_name": "KvkeepStorage", "socket": "PATH",
        "hicache_storage_pass_prefix_keys": true}'

`disk_cache` and `disk_cache_size` may take the place of `socket`.
"""

from kvkeep.sglang.version import check_version

check_version()  # First, since another version may lack what the back end imports.

from kvkeep.sglang.storage import KvkeepStorage  # noqa: E402

__all__ = ["KvkeepStorage"]
