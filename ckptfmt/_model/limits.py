"""How much a file may ask of us. docs/reference/limits.md gives the reasons."""

HEADER_BYTES = 100_000_000
MANIFEST_BYTES = 1_000_000_000
RANK = 32
ELEMENTS = 2**56
COUNTER = 2**63
NESTING = 100
PICKLE_BYTES = 2**31
ARCHIVE_FILES = 100_000
# Compression and archives, one inside the other.
WRAPPERS = 4

# A pickle can name one list many times. Written out, it may have this many values, and
# this many more for each of its bytes.
PICKLE_VALUES_FREE = 1_000_000
PICKLE_VALUES_PER_BYTE = 2

# Sparse, broadcast and compressed tensors are larger than their stored form. Up to
# EXPANSION_FREE bytes in one file that is no concern; beyond, the ratio is capped.
EXPANSION_FREE = 2**30
EXPANSION_RATIO = 2_000
