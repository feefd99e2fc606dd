"""What a model file may hold. Each limit is checked before the memory is spent."""

from secateur.spec.errors import InvalidModelError

MAX_TENSOR_BYTES = 8 * 2**30
"""All of a model's tensors together."""
MAX_EXPANSION = 100
"""How many times its own size an archive may unpack to."""
MAX_TENSORS = 100_000
MAX_WEIGHT_SETS = 100
MAX_DIMENSIONS = 8
MAX_NAME_LENGTH = 1024
MAX_DESCRIPTION_BYTES = 64 * 2**20
"""A file's pickle, JSON or header: everything but the tensors' values."""
MAX_NESTING = 32
MAX_NODES = 50_000
MAX_SIZE_TERMS = 30
"""The operations in the expression of one size."""
MAX_PIECES = 2**16
"""The tensors that one operator, such as `split`, may give."""
MAX_ACTIVATION_BYTES = 8 * 2**30
"""The values that are alive at once while a batch of two runs."""


def check_limit(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise InvalidModelError(f"it has more than the limit of {limit:,} {what}")
