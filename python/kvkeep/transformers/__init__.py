"""kvkeep under Hugging Face's `generate`. It needs PyTorch. See docs/library.md."""

from kvkeep.transformers.batch_cache import BatchCache
from kvkeep.transformers.model_cache import ModelCache

__all__ = ["BatchCache", "ModelCache"]
