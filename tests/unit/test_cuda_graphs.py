"""Which bucket's CUDA graphs a micro-batch takes. The choice needs no GPU; tests/gpu/ replays the graphs."""

import random
from itertools import accumulate

import pytest
import torch

from zeroloop.fast.graph_buckets import BucketedGraphs, Mode, StaticPacking

MAX_TOKENS = 8192
MAX_SEQLEN = 512
TRAINING = Mode(lora_enabled=True, dropout_enabled=True)


def choose(runner, num_tokens, num_sequences=16, mode=TRAINING):
    """Choose a bucket, and pretend to capture it. Returns how many tokens and sequences it holds."""
    bucket = runner.choose_bucket(num_tokens, num_sequences, mode)
    runner.graphs.setdefault(bucket, None)
    return bucket.num_tokens, bucket.max_sequences


def warmed_up_runner():
    """A runner that has seen 100 micro-batches of 3,000 tokens."""
    runner = BucketedGraphs(MAX_TOKENS, MAX_SEQLEN)
    assert choose(runner, 3000) == (MAX_TOKENS, 32)  # the largest bucket is captured first
    assert {choose(runner, 3000) for _ in range(99)} == {(3072, 16)}
    return runner


def test_a_rare_bucket_borrows_until_it_is_common():
    runner = warmed_up_runner()
    assert [choose(runner, 2700, 5) for _ in range(5)] == [(3072, 16)] * 3 + [(2816, 8)] * 2


def test_a_bucket_that_does_not_fit_is_not_borrowed():
    assert choose(warmed_up_runner(), 3073) == (3200, 16)
    assert choose(warmed_up_runner(), 2559) == (2560, 16)  # 513 tokens of padding would exceed MAX_SEQLEN
    assert choose(warmed_up_runner(), 2700, 17) == (2816, 32)
    assert choose(warmed_up_runner(), 2700, mode=TRAINING._replace(lora_enabled=False)) == (2816, 16)


def test_every_choice_holds_its_micro_batch_and_little_more():
    runner = warmed_up_runner()
    rng = random.Random(0)
    real_tokens = 0
    padded_tokens = 0
    for _ in range(3000):
        num_tokens = min(MAX_TOKENS, int(rng.lognormvariate(8, 0.3)))
        num_sequences = rng.randint(1, 40)
        size, max_sequences = choose(runner, num_tokens, num_sequences)
        assert 0 <= size - num_tokens <= MAX_SEQLEN
        assert max_sequences >= num_sequences
        real_tokens += num_tokens
        padded_tokens += size
    assert padded_tokens < 1.1 * real_tokens
    assert len(runner.graphs) < len(runner.bucket_counts) / 2


@pytest.mark.parametrize("lengths", [[1], [512], [300, 212], [512] * 15, [512] * 16, [1] * 8191, [7] * 32])
def test_the_first_micro_batchs_padding_forms_sequences_no_longer_than_the_rows(lengths):
    runner = BucketedGraphs(MAX_TOKENS, MAX_SEQLEN)
    bucket = runner.choose_bucket(sum(lengths), len(lengths), TRAINING)
    static = StaticPacking(runner.max_tokens, runner.max_seqlen, torch.device("cpu"))
    static.fill(torch.tensor([0, *accumulate(lengths)]), sum(lengths), bucket)
    packing = static.of(bucket)
    padded_lengths = packing.cu_seqlens.diff().tolist()
    assert padded_lengths[: len(lengths)] == lengths
    assert sum(padded_lengths) == MAX_TOKENS
    assert min(padded_lengths) >= 0
    assert max(padded_lengths) <= packing.max_seqlen == MAX_SEQLEN
