"""The errors that reach users. Each message is one line that names the cause."""


class KvkeepError(Exception):
    """The base of them all."""


class ModelError(KvkeepError):
    """A model cannot be fetched or converted."""


class InvalidArgumentError(KvkeepError, ValueError):
    """The call is wrong, and has changed nothing."""


class ContextLengthError(InvalidArgumentError):
    """A sequence would not fit even with the pool to itself."""


class UnsupportedError(KvkeepError):
    """The call is well-formed, but kvkeep cannot do it."""


class CacheFullError(KvkeepError):
    """Live sequences leave no room. The same call may succeed once one is freed."""


class UnavailableError(KvkeepError):
    """Something that the call needs is closed, in use, absent or too slow."""


class StorageError(KvkeepError, OSError):
    """A file or folder cannot be used."""
