"""XXH3, 64 bits wide, with seed 0 and the default secret, for the minimal reader."""

import numpy as np

SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
    "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
    "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
    "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
Q1, Q2, Q3 = 0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D
P1, P2, P3 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9
P4, P5 = 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5
MASK = 2**64 - 1
STRIPE, BLOCK = 64, 1024


def hexdigest(data: bytes) -> str:
    size = len(data)
    algorithm = _short if size <= 16 else _medium if size <= 240 else _long
    return f"{algorithm(data, size):016x}"


def _short(data, size):
    if size > 8:
        low = _word(data, 0) ^ _word(SECRET, 24) ^ _word(SECRET, 32)
        high = _word(data, size - 8) ^ _word(SECRET, 40) ^ _word(SECRET, 48)
        swapped = int.from_bytes(low.to_bytes(8, "little"), "big")
        return _avalanche(size + swapped + high + _fold(low, high))
    if size > 3:
        h = _word(data[-4:] + data[:4], 0) ^ _word(SECRET, 8) ^ _word(SECRET, 16)
        h ^= (h << 49 | h >> 15) ^ (h << 24 | h >> 40)
        h = h * 0x9FB21C651E98DF25 & MASK
        h = (h ^ (h >> 35) + size) * 0x9FB21C651E98DF25 & MASK
        return h ^ h >> 28
    if size:
        h = data[-1] | size << 8 | data[0] << 16 | data[size // 2] << 24
        h ^= _word(SECRET, 0, 4) ^ _word(SECRET, 4, 4)
    else:
        h = _word(SECRET, 56) ^ _word(SECRET, 64)
    h = (h ^ h >> 33) * P2 & MASK
    h = (h ^ h >> 29) * P3 & MASK
    return h ^ h >> 32


def _medium(data, size):
    h = size * P1
    if size <= 128:
        for i in range((size + 31) // 32):
            h += _mix(data, 16 * i, 32 * i) + _mix(data, size - 16 * (i + 1), 32 * i + 16)
        return _avalanche(h)
    h = _avalanche(h + sum(_mix(data, 16 * i, 16 * i) for i in range(8)))
    h += sum(_mix(data, 16 * i, 16 * (i - 8) + 3) for i in range(8, size // 16))
    return _avalanche(h + _mix(data, size - 16, 119))


def _long(data, size):
    keys = np.concatenate([_stripes(SECRET, 8 * i, 1) for i in range(BLOCK // STRIPE)])
    scrambler = _stripes(SECRET, 128, 1)[0]
    lanes = np.array([Q3, P1, P2, P3, P4, Q2, P5, Q1], "<u8")
    blocks, rest = divmod(size - 1, BLOCK)
    for block in range(blocks):
        lanes += _accumulate(_stripes(data, block * BLOCK, len(keys)), keys)
        lanes = (lanes ^ lanes >> 47 ^ scrambler) * Q1
    count = rest // STRIPE
    lanes += _accumulate(_stripes(data, blocks * BLOCK, count), keys[:count])
    lanes += _accumulate(_stripes(data, size - STRIPE, 1), _stripes(SECRET, 121, 1))
    merged = lanes.astype("<u8").tobytes()
    return _avalanche(size * P1 + sum(_mix(merged, 16 * i, 11 + 16 * i) for i in range(4)))


def _stripes(data, at, count):
    return np.frombuffer(data, "<u8", 8 * count, at).reshape(count, 8)


def _accumulate(stripes, keys):
    keyed = stripes ^ keys
    neighbours = stripes[:, [1, 0, 3, 2, 5, 4, 7, 6]]
    return (neighbours + (keyed & 0xFFFFFFFF) * (keyed >> 32)).sum(0)


def _word(data, at, size=8):
    return int.from_bytes(data[at : at + size], "little")


def _mix(data, at, key):
    return _fold(_word(data, at) ^ _word(SECRET, key), _word(data, at + 8) ^ _word(SECRET, key + 8))


def _fold(a, b):
    return (a * b ^ a * b >> 64) & MASK


def _avalanche(h):
    h &= MASK
    h = (h ^ h >> 37) * 0x165667919E3779F9 & MASK
    return h ^ h >> 32
