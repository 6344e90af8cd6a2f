"""Which set of CUDA graphs a micro-batch takes. The choice needs no GPU; test_gpu.py replays them."""

import random

from zeroloop.fast.cuda_graphs import Graphs

TRAINING = True, True


def take(graphs, tokens, sequences=16, mode=TRAINING):
    key = graphs.choose(tokens, sequences, mode)
    graphs.sets.setdefault(key, [])
    return key.size, key.slots


def warmed_up():
    graphs = Graphs([], 8192, 512)
    assert take(graphs, 3000) == (8192, 16)
    assert {take(graphs, 3000) for _ in range(99)} == {(3072, 16)}
    return graphs


def test_a_rare_shape_borrows_until_it_is_common():
    graphs = warmed_up()
    assert [take(graphs, 2700, 5) for _ in range(5)] == [(3072, 16)] * 3 + [(2816, 8)] * 2


def test_a_set_that_does_not_fit_is_not_borrowed():
    assert take(warmed_up(), 3073) == (3200, 16)
    assert take(warmed_up(), 2559) == (2560, 16)  # 513 tokens of padding would be the longest sequence
    assert take(warmed_up(), 2700, 17) == (2816, 32)
    assert take(warmed_up(), 2700, mode=(False, True)) == (2816, 16)


def test_every_choice_holds_its_micro_batch_and_little_more():
    graphs, draw, real, padded = warmed_up(), random.Random(0), 0, 0
    for _ in range(3000):
        tokens, sequences = min(8192, int(draw.lognormvariate(8, 0.3))), draw.randint(1, 40)
        size, slots = take(graphs, tokens, sequences)
        assert 0 <= size - tokens <= 512 and slots >= sequences
        real, padded = real + tokens, padded + size
    assert padded < 1.1 * real
    assert len(graphs.sets) < len(graphs.met) / 2
