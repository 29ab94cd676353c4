"""How much a file may ask of us. docs/reference/limits.md lists these for users."""

HEADER_BYTES = 100_000_000  # The safetensors library reads no more.
MANIFEST_BYTES = 1_000_000_000  # It is parsed in memory.
RANK = 32
ELEMENTS = 2**56  # A tensor's size in bits must fit a 64-bit integer.
COUNTER = 2**63  # It is an int64 in ONNX.
NESTING = 100  # Anything deeper is a cycle, or an attack on the stack.
PICKLE_BYTES = 2**31  # It is parsed in memory.
ARCHIVE_FILES = 100_000  # They are unpacked to the disk.
# Compression and archives, one inside the other.
WRAPPERS = 4

# A pickle can name one list many times. Written out, it may have this many values, and
# this many more for each of its bytes.
PICKLE_VALUES_FREE = 1_000_000
PICKLE_VALUES_PER_BYTE = 2

# Sparse, broadcast and compressed tensors are larger than their stored form. Up to
# EXPANSION_FREE bytes in one file that is no concern; beyond, the ratio is capped.
EXPANSION_FREE = 2**30
EXPANSION_RATIO = 2_000  # Deflate itself reaches about 1,000.
