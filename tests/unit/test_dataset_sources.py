"""What a name in `dataset` resolves to: files, folders, Hugging Face datasets and entries of dataset_info.json."""

import json

import datasets
import pytest
from support.dataset import SHARED, chat, load, needs_shared, texts, write_jsonl

from zeroloop.config import Settings, UserError, read_settings


def pairs(*words):
    return [{"question": word, "answer": word} for word in words]


def chats(*words):
    return [chat(word, word) for word in words]


def load_texts(tmp_path, *names, **overrides):
    dataset, _ = load(tmp_path, *names, **overrides)
    return texts(dataset)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set" / "more").mkdir(parents=True)
    write_jsonl(tmp_path / "set" / "b.jsonl", pairs("b"))
    write_jsonl(tmp_path / "set" / "a.jsonl", pairs("a"))
    (tmp_path / "set" / "more" / "c.csv").write_text("question,answer\nc,c\n")
    for clutter in ("README.md", "LICENSE.txt", "._a.jsonl"):
        (tmp_path / "set" / clutter).write_text("not data")
    return tmp_path / "set"


def test_a_folder_a_glob_and_a_list_are_read_in_order(tmp_path, folder):
    assert load_texts(tmp_path, folder) == chats("a", "b", "c")
    assert load_texts(tmp_path, folder / "*.jsonl") == chats("a", "b")
    assert load_texts(tmp_path, "more", "b.jsonl", dataset_dir=str(folder)) == chats("c", "b")


def test_training_on_a_folders_test_file_is_pointed_out(tmp_path, folder, capsys):
    write_jsonl(folder / "test.jsonl", pairs("t"))
    load(tmp_path, folder)
    assert "test.jsonl too" in capsys.readouterr().out


def test_a_missing_file_gets_the_nearest_name(tmp_path, folder):
    with pytest.raises(UserError, match=r"No data file matches .*aa\.jsonl\. Did you mean .*/a\.jsonl\?"):
        load(tmp_path, folder / "aa.jsonl")


def test_a_split_of_a_file_is_refused_rather_than_ignored(tmp_path, folder):
    with pytest.raises(UserError, match="max_samples"):
        load(tmp_path, folder / "a.jsonl", dataset_split="train[:1]")


def test_dataset_info_maps_columns_and_tags(tmp_path):
    write_jsonl(
        tmp_path / "a.jsonl", [{"Talk": [{"who": "Kunde", "said": "q"}, {"who": "user", "said": "a"}], "rule": "s"}]
    )
    write_jsonl(tmp_path / "b.jsonl", [{"f": "q", "e": "i", "w": "a"}])
    write_jsonl(tmp_path / "c.jsonl", [{"body": "t"}])
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "Kunde", "assistant_tag": "user"}
    entries = {
        "talk": {
            "file_name": "a.jsonl",
            "formatting": "sharegpt",
            "columns": {"messages": "Talk", "system": "rule"},
            "tags": tags,
        },
        "pairs": {"file_name": "b.jsonl", "columns": {"prompt": "f", "query": "e", "response": "w"}},
        "prose": {"file_name": "c.jsonl", "columns": {"prompt": "body"}},
        "gone": {"file_name": "d.jsonl"},
        "judged": {"file_name": "b.jsonl", "columns": {"kto_tag": "label"}},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps(entries))
    dataset, _ = load(tmp_path, "talk", "pairs", "prose", dataset_dir=str(tmp_path))
    assert texts(dataset) == [chat("q", "a", system_prompt="s"), chat("q\ni", "a"), "⟦t<|im_end|>⟧"]
    for name, cause in [("gone", r"d\.jsonl, which does not exist"), ("judged", "unwanted")]:
        with pytest.raises(UserError, match=cause):
            load(tmp_path, name, dataset_dir=str(tmp_path))


@needs_shared
@pytest.mark.parametrize("file", ["glaive_toolcall_en_demo.json", "c4_demo.jsonl"])
def test_a_real_dataset_info_gives_the_rows_of_the_file(tmp_path, file):
    by_name, _ = load(tmp_path, file.split(".")[0], dataset_dir=str(SHARED))
    assert by_name.fingerprint == load(tmp_path, SHARED / file)[0].fingerprint


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A dataset repository on disk, which `datasets` loads in place of org/sums."""
    real_load_dataset = datasets.load_dataset
    repository = tmp_path / "repository"
    repository.mkdir()
    card = "---\nconfigs:\n"
    for config in ("main", "other"):
        card += f"- config_name: {config}\n  data_files:\n"
        for split in ("train", "test"):
            write_jsonl(repository / f"{config}-{split}.jsonl", pairs(*(f"{config} {split} {n}" for n in range(4))))
            card += f"  - split: {split}\n    path: {config}-{split}.jsonl\n"
    (repository / "README.md").write_text(card + "---\n")

    def load_local_dataset(name, *args, **kwargs):
        assert name in ("org/sums", str(repository))
        return real_load_dataset(str(repository), *args, cache_dir=str(tmp_path / "datasets"), **kwargs)

    monkeypatch.setattr(datasets, "load_dataset", load_local_dataset)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return repository


def test_a_hub_dataset_is_named_by_config_and_split(tmp_path, hub):
    dataset, eval_dataset = load(
        tmp_path, "org/sums", dataset_config="main", dataset_split="train[:2]", eval_dataset=("org/sums",)
    )
    assert texts(dataset) == chats("main train 0", "main train 1")
    assert texts(eval_dataset) == chats(*(f"main test {n}" for n in range(4)))


def test_slices_and_lists_coexist(tmp_path, hub):
    flags = ["--model_name_or_path", "m", "--dataset", f"org/sums:other:train[1:2]+test[:1],{hub}:main:train[-1:]"]
    dataset, _ = load(tmp_path, *read_settings(Settings, flags).dataset)
    assert texts(dataset) == chats("other train 1", "other test 0", "main train 3")


def test_two_slices_of_one_split_do_not_share_tokens(tmp_path, hub):
    assert load_texts(tmp_path, "org/sums:main:train[:1]") == chats("main train 0")
    assert load_texts(tmp_path, "org/sums:main:train[1:2]") == chats("main train 1")


def test_dataset_info_can_name_a_hub_dataset(tmp_path, hub):
    entry = {"hf_hub_url": "org/sums", "subset": "other", "split": "test[:1]"}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"sums": entry}))
    assert load_texts(tmp_path, "sums", dataset_dir=str(tmp_path)) == chats("other test 0")


@pytest.mark.parametrize(("name", "cause"), [("org/sums:main:dev", "Unknown split"), ("org/sums:third:train", "third")])
def test_a_wrong_config_or_split_is_explained(tmp_path, hub, name, cause):
    with pytest.raises(UserError, match=cause):
        load(tmp_path, name)


def test_a_saved_dataset_gives_its_training_split_alone(tmp_path):
    splits = {name: datasets.Dataset.from_list(pairs(name)) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert load_texts(tmp_path, tmp_path / "saved") == chats("train")
    assert load_texts(tmp_path, tmp_path / "saved" / "test") == chats("test")


def test_what_datasets_leaves_in_a_saved_folder_is_not_trained_on(tmp_path):
    datasets.Dataset.from_list(pairs("a", "b")).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"answer": "changed"})
    assert list(tmp_path.glob("saved/cache-*.arrow"))
    assert load_texts(tmp_path, tmp_path / "saved") == chats("a", "b")


@pytest.mark.parametrize("pattern", ["", "*.jsonl"])
def test_a_link_to_a_missing_file_is_not_skipped(tmp_path, folder, pattern):
    (folder / "d.jsonl").symlink_to(tmp_path / "unmounted.jsonl")
    with pytest.raises(UserError, match=r"Cannot read .*d\.jsonl"):
        load(tmp_path, folder / pattern)


def test_a_split_that_does_not_apply_is_pointed_out(tmp_path, folder, capsys):
    (tmp_path / "dataset_info.json").write_text(json.dumps({"listed": {"file_name": "set/a.jsonl"}}))
    load(tmp_path, "listed", folder / "b.jsonl", dataset_dir=str(tmp_path), dataset_split="train[:1]")
    assert capsys.readouterr().out.count("The split train[:1] does not apply to") == 2


def test_a_damaged_saved_dataset_is_explained(tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "dataset_dict.json").write_text("{}")
    with pytest.raises(UserError, match="cannot load it"):
        load(tmp_path, tmp_path / "saved")


def test_a_saved_dataset_names_the_splits_that_it_has(tmp_path):
    datasets.DatasetDict(dev=datasets.Dataset.from_list(pairs("a"))).save_to_disk(tmp_path / "saved")
    for split in (None, "test"):
        with pytest.raises(UserError, match=f"has no split {split or 'train'}, only dev"):
            load(tmp_path, tmp_path / "saved", dataset_split=split)
