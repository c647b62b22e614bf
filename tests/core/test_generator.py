"""The generator against Philox4x32-10, and the tests of counts against laws that are wrong."""

import numpy as np
import pytest

from fastnoise._core.random.generator import random_words

from ..support.counts import assert_law, assert_random_subsets, assert_unrelated

# Counter, key and result, from the file kat_vectors of Random123 (Salmon, Moraes, Dror and Shaw).
KNOWN_ANSWERS = [
    ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]


def number(halves):
    return sum(int(half, 16) << 32 * place for place, half in enumerate(halves.split()))


def philox(counter, key):
    """One block, on Python's integers."""
    x = [counter >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96)]
    keys = [key & 0xFFFFFFFF, key >> 32]
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * x[0], 2**32), divmod(0xCD9E8D57 * x[2], 2**32)
        x = [high1 ^ x[1] ^ keys[0], low1, high0 ^ x[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return sum(half << 32 * place for place, half in enumerate(x))


def blocks(key, stream, group, groups):
    words = random_words(key, stream, group, groups).tolist()
    return [row[lane] | row[8 + lane] << 64 for row in words for lane in range(8)]


@pytest.mark.parametrize("vector", KNOWN_ANSWERS)
def test_known_answers(vector):
    counter, key, expected = map(number, vector)
    stream, block = divmod(counter, 2**64)
    assert philox(counter, key) == expected
    assert blocks(key, stream, block // 8, 1)[block % 8] == expected


@pytest.mark.parametrize("groups", [1, 2, 3, 4, 5, 9])
@pytest.mark.parametrize("group", [0, 2**29 - 2, 2**60 + 12345])
def test_streams_match_plain_python(group, groups):
    key, stream = np.random.default_rng(groups).integers(2**64, size=2, dtype=np.uint64).tolist()
    expected = [philox(stream << 64 | block, key) for block in range(8 * group, 8 * (group + groups))]
    assert blocks(key, stream, group, groups) == expected


def test_neighbouring_keys_and_streams_are_unrelated():
    first = random_words(0, 0, 0, 1000).view(np.uint8).astype(int) % 16
    for key, stream in [(1, 0), (0, 1), (2**32, 0), (0, 2**63)]:
        assert_unrelated(first, random_words(key, stream, 0, 1000).view(np.uint8) % 16)


def test_the_tests_of_counts_notice_wrong_laws():
    rng = np.random.default_rng(0)
    right = np.array([rng.choice(10_000, 500, replace=False) for _ in range(200)])
    assert_random_subsets(right, 10_000)
    runs = np.sort(right.reshape(200, -1, 2)).reshape(right.shape)
    for batches, n in [(right, 10_500), (runs, 10_000), (np.repeat(right[:100], 2, 0), 10_000)]:
        with pytest.raises(AssertionError):
            assert_random_subsets(batches, n)
    for cells in (rng.integers(256, size=200_000) % 20, np.arange(200_000) % 20):
        with pytest.raises(AssertionError):
            assert_law(cells, np.ones(20))
