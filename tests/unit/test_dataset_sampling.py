"""Mixing datasets, and taking a part of them."""

import json
from collections import Counter

import pytest
from support.dataset import load, texts, write_jsonl

from zeroloop.config import Settings, UserError, read_settings


@pytest.fixture
def sets(tmp_path):
    """Set a has 40 rows of 4 tokens, and set b 10 rows of 8."""
    first = write_jsonl(tmp_path / "a.jsonl", [{"text": f"a{index:02}"} for index in range(40)])
    second = write_jsonl(tmp_path / "b.jsonl", [{"text": f"b{index:06}"} for index in range(10)])
    return first, second


def names(dataset):
    return [text.removeprefix("⟦").removesuffix("<|im_end|>⟧") for text in texts(dataset)]


def sizes(dataset):
    counts = Counter(name[0] for name in names(dataset))
    return counts["a"], counts["b"]


def repeats(dataset, letter):
    """How often the rows of that set occur."""
    return set(Counter(name for name in names(dataset) if name[0] == letter).values())


def load_named(tmp_path, samples_of_a, samples_of_b, **settings):
    entries = {"a": {"file_name": "a.jsonl", "num_samples": samples_of_a}}
    entries["b"] = {"file_name": "b.jsonl", "num_samples": samples_of_b}
    (tmp_path / "dataset_info.json").write_text(json.dumps(entries))
    return load(tmp_path, "a", "b", dataset_dir=str(tmp_path), **settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (40, 10)),
        ({"interleave_probs": (0.5, 0.5)}, (40, 40)),
        ({"interleave_probs": (1.0, 3.0)}, (40, 120)),
        ({"interleave_probs": (1.0, 0.0)}, (40, 0)),
        ({"interleave_probs": (0.6, 0.4), "mix_strategy": "interleave_under"}, (15, 10)),
        ({"mix_strategy": "interleave_over"}, (40, 40)),
        ({"interleave_probs": (0.5, 0.5), "mix_strategy": "interleave_once"}, (40, 10)),
        ({"interleave_probs": (0.25, 0.75), "max_samples": 8}, (2, 6)),
    ],
)
def test_an_epoch_has_the_shares_that_were_asked_for(tmp_path, sets, settings, expected):
    assert sizes(load(tmp_path, *sets, **settings)[0]) == expected


def test_no_row_is_repeated_again_before_the_others_have_been(tmp_path, sets):
    dataset, _ = load(tmp_path, *sets, interleave_probs=(8.0, 5.0))
    assert sizes(dataset) == (40, 25)
    assert repeats(dataset, "a") == {1}
    assert repeats(dataset, "b") == {2, 3}


def test_a_mix_depends_on_the_seed_alone(tmp_path, sets):
    def drawn(**settings):
        return names(load(tmp_path, *sets, mix_strategy="interleave_under", **settings)[0])

    assert drawn() == drawn(token_cache_dir=str(tmp_path / "other"), preprocessing_num_workers=2, max_steps=3)
    assert drawn() != drawn(seed=1)


def test_num_samples_draws_from_a_larger_set_and_repeats_a_smaller_one(tmp_path, sets, capsys):
    dataset, _ = load_named(tmp_path, 10, 30)
    assert sizes(dataset) == (10, 30)
    assert repeats(dataset, "a") == {1}
    assert repeats(dataset, "b") == {3}
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "  a: 10 rows (25%), 40 tokens (14%), 30 trained (12%); 30 more rows are never used",
        "  b: 30 rows (75%), 240 tokens (86%), 210 trained (88%), by repeating 10 rows",
    ]


def test_num_samples_never_repeats_a_row_of_eval_dataset(tmp_path, sets):
    _, held_out = load_named(tmp_path, 5, 30, eval_dataset=("a", "b"))
    assert sizes(held_out) == (5, 10)


@pytest.mark.parametrize("value", [0, -1, 2.5, "ten", True])
def test_num_samples_must_be_a_count(tmp_path, sets, value):
    with pytest.raises(UserError, match=r"has num_samples .* Give a whole number of rows"):
        load_named(tmp_path, value, None)


@pytest.mark.parametrize("seed", range(4))
def test_no_held_out_row_is_trained_through_repetition(tmp_path, sets, seed):
    first, second = sets
    splits = [
        load(tmp_path, first, second, interleave_probs=(0.1, 0.9), val_size=0.3, seed=seed),
        load(tmp_path, first, second, second, val_size=0.3, seed=seed),
        load(tmp_path, first, tmp_path / "*.jsonl", interleave_probs=(0.5, 0.5), val_size=0.3, seed=seed),
        load_named(tmp_path, 20, 100, val_size=0.3, seed=seed),
    ]
    for train, held_out in splits:
        assert len(held_out) >= 9
        assert not set(names(train)) & set(names(held_out))
    train_sizes = sizes(splits[0][0])
    assert train_sizes[1] == 9 * train_sizes[0]


def test_a_set_with_no_row_left_for_its_share_is_refused(tmp_path, sets):
    empty = write_jsonl(tmp_path / "empty.jsonl", [{"text": " "}])
    with pytest.raises(UserError, match=r"empty\.jsonl has no row left for its share"):
        load(tmp_path, sets[0], empty, interleave_probs=(0.5, 0.5))


def test_a_mix_that_would_fill_the_memory_is_refused(tmp_path, sets):
    with pytest.raises(UserError, match="would repeat more than the limit of 100,000,000 rows"):
        load(tmp_path, *sets, interleave_probs=(1e-12, 1.0))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--interleave_probs=0.5"], "has 1 shares .* for 2 name"),
        (["--interleave_probs=-1,2"], "Give each dataset's share"),
        (["--interleave_probs=0,0"], "Give each dataset's share"),
        (["--interleave_probs=a,b"], "a list of numbers"),
        (["--interleave_probs=1,1", "--mix_strategy=concat"], "concat takes every row once"),
    ],
)
def test_shares_that_make_no_mix_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        read_settings(Settings, ["--model_name_or_path=model", "--dataset=a.jsonl,b.jsonl", *flags])


def test_max_samples_draws_from_all_the_data_and_names_the_other_meaning(tmp_path, sets, capsys):
    dataset, _ = load(tmp_path, *sets, max_samples=4)
    assert len(dataset) == 4
    assert "first 4 rows of each dataset; for that, set max_samples_per_dataset" in capsys.readouterr().out

    load(tmp_path, *sets, max_samples=50)
    assert "note:" not in capsys.readouterr().out


def test_max_samples_per_dataset_takes_the_first_rows_of_each(tmp_path, sets):
    load(tmp_path, *sets)  # its entry in the cache must not be taken
    train, held_out = load(tmp_path, *sets, max_samples_per_dataset=2, eval_dataset=(str(tmp_path / "*.jsonl"),))
    assert names(train) == ["a00", "a01", "b000000", "b000001"]
    assert names(held_out) == ["a00", "a01"]
