"""KeepEmpty and Corrected with the collators that people write."""

import dataclasses
import random
import types

import numpy as np
import pytest

import fastnoise as fn

from ...support.schemes import listed

torch = pytest.importorskip("torch")

from torch.nn.utils.rnn import pad_sequence  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

from fastnoise.integrations.torch import Batch, BatchSampler, Corrected, KeepEmpty  # noqa: E402

RAGGED = [torch.full((3 + row % 4,), row) for row in range(10)]


def padded(samples):
    return pad_sequence(samples, batch_first=True)


@dataclasses.dataclass(frozen=True, slots=True)
class Tokens:
    ids: torch.Tensor
    size: int
    name: str = "tokens"


@pytest.mark.parametrize(
    ("collate", "shape"),
    [
        (padded, (0, 3)),
        (pad_sequence, (3, 0)),
        (torch.cat, (0,)),
        (lambda samples: padded(samples).squeeze(), (0, 3)),
        (lambda samples: padded(samples).numpy(), (0, 3)),
        (lambda samples: torch.eye(len(samples)), (0, 0)),
        (lambda samples: np.cumsum([0, *map(len, samples)]), (1,)),
    ],
)
def test_an_empty_tensor_loses_whichever_axes_hold_rows(collate, shape):
    assert KeepEmpty(RAGGED, collate)([]).shape == shape


def test_an_empty_batch_keeps_its_containers():
    assert KeepEmpty(RAGGED, list)([]) == KeepEmpty([object()], list)([]) == []
    assert KeepEmpty(RAGGED, lambda s: ([x.tolist() for x in s], list(map(len, s)), "train"))([]) == ([], [], "train")
    tokens = KeepEmpty(RAGGED, lambda s: Tokens(padded(s), len(s)))([])
    assert (type(tokens), tokens.ids.shape, tokens.size, tokens.name) == (Tokens, (0, 3), 0, "tokens")
    plain = KeepEmpty(RAGGED, lambda s: types.SimpleNamespace(ids=padded(s), mask=None))([])
    assert plain.ids.shape == (0, 3) and plain.mask is None
    with pytest.raises(TypeError, match="empty batch of range"):
        KeepEmpty(RAGGED, lambda s: range(len(s)))([])


def test_a_collator_may_take_its_samples_apart():
    keep = KeepEmpty([{"label": 1}], lambda samples: torch.tensor([sample.pop("label") for sample in samples]))
    assert keep([]).shape == keep([]).shape == (0,)


def test_the_padding_collator_of_transformers():
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "a": 1}, unk_token="pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    empty = KeepEmpty(["a a"], lambda texts: tokenizer(texts, padding=True, return_tensors="pt"))([])
    assert type(empty) is transformers.BatchEncoding and empty.input_ids.shape == (0, 2) and empty.encodings == []

    data = Corrected([{"input_ids": [1] * (1 + row)} for row in range(10)])
    collate = KeepEmpty(data, transformers.DataCollatorWithPadding(tokenizer))
    loader = DataLoader(data, batch_sampler=BatchSampler(fn.Poisson(10, 1, rng=0)), collate_fn=collate)
    for (batch, corrections), rows in zip(loader, fn.Poisson(10, 1, rng=0).draw(10), strict=True):
        assert batch.attention_mask.sum(1).tolist() == list(rows + 1) and len(corrections) == len(rows)


def of_pairs(pairs):
    return padded([sample for sample, _ in pairs]), torch.tensor([c for _, c in pairs], dtype=torch.float64)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("collate", "size"),
    [
        (padded, 7),
        (of_pairs, 7),
        (KeepEmpty(Corrected(RAGGED), padded), 1),
        (KeepEmpty(Corrected(RAGGED), of_pairs), 1),
        (KeepEmpty(RAGGED, padded), 1),
    ],
)
def test_corrections_pass_a_padding_collator(collate, size, workers):
    expected = listed(fn.Poisson(10, size, rng=0).draw(12))
    batches = BatchSampler(fn.Poisson(10, size, rng=0), batches=12)
    loader = DataLoader(Corrected(RAGGED), batch_sampler=batches, collate_fn=collate, num_workers=workers)
    assert ([] in expected) == (size == 1)
    for (ids, corrections), rows in zip(loader, expected, strict=True):
        assert ids[:, 0].tolist() == rows and corrections.tolist() == [1 / size] * len(rows)
        assert corrections.dtype == torch.float64


def test_a_collator_that_sorts_must_take_the_corrections_along():
    def first_batch(collate):
        batches = BatchSampler(fn.Importance(np.arange(1, 11), 6, rng=0))
        return next(iter(DataLoader(Corrected(RAGGED), batch_sampler=batches, collate_fn=collate)))

    with pytest.raises(ValueError, match="reorders its samples"):
        first_batch(lambda samples: padded(sorted(samples, key=len)))
    for collate in (padded, lambda pairs: of_pairs(sorted(pairs, key=lambda pair: len(pair[0])))):
        ids, corrections = first_batch(collate)
        np.testing.assert_allclose(corrections, 55 / (ids[:, 0].double() + 1) / 60)


@pytest.mark.parametrize(("place", "earlier"), [(2, 0), (9, 0), (9, 1), (9, 31)])
def test_a_swap_is_seen_late_in_a_batch_or_in_a_late_batch(place, earlier):
    # A stable sort keeps samples of one length in order, and only row `place` is shorter.
    data = Corrected([torch.full((1 if row == place else 2,), row) for row in range(10)])
    batches = [Batch(range(size), np.arange(1.0, size + 1)) for size in [9] * earlier + [10]]
    loader = iter(DataLoader(data, batch_sampler=batches, collate_fn=lambda samples: padded(sorted(samples, key=len))))
    assert [next(loader)[0][:, 0].tolist() for _ in range(earlier)] == batches[:-1]
    with pytest.raises(ValueError, match="reorders its samples"):
        next(loader)


def test_trying_a_collator_does_not_move_its_random_state():
    def jittered(samples):
        return padded(samples), random.random()

    random.seed(0)
    batches = BatchSampler(fn.Importance(np.arange(1, 11), 6, rng=0))
    seen = [jitter for (_, jitter), _ in DataLoader(Corrected(RAGGED), batch_sampler=batches, collate_fn=jittered)]
    expected = random.Random(0)
    assert seen == [expected.random() for _ in seen]
