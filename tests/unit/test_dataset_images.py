"""Rows with images: their formats, their files, and the errors that are caught before training starts."""

import base64
import importlib.util
import io
import json
import shutil
import struct
import zlib
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from support.dataset import byte_tokenizer
from support.images import MAX_PIXELS, exchange, mixed_rows, noise, own_inputs, tiny_model, write_jsonl
from transformers import AutoProcessor

import data
import model_setup
from zeroloop.config import Settings, UserError
from zeroloop.dataset import tokenization
from zeroloop.dataset.collation import collate
from zeroloop.dataset.report import preview_rows


@pytest.fixture
def load(tmp_path, tmp_path_factory):
    """load(rows) tokenizes a list of rows, or a named source, for a tiny model. The image a.png exists."""

    def load_dataset(rows, kind="qwen2_5_vl", **values):
        source = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        settings = Settings(
            model_name_or_path=str(tiny_model(tmp_path_factory.getbasetemp(), kind)),
            dataset=(str(source),),
            **{"token_cache_dir": str(tmp_path / "cache"), "image_max_pixels": MAX_PIXELS} | values,
        )
        processor = model_setup.load_tokenizer(settings)
        if settings.preview or settings.preview_file:
            return preview_rows(data.load(settings, processor)[0], processor, settings)
        return data.load(settings, processor)[0]

    noise(84, 56).save(tmp_path / "a.png")
    return load_dataset


def row(question="<image>What?", answer="A", **columns):
    return {"messages": exchange(question, answer), **(columns or {"images": ["a.png"]})}


def first_image(dataset, index=0):
    (sequence,) = dataset[index]
    return sequence["images"][0]


def row_with_part(part, **columns):
    return {"messages": exchange([part, {"type": "text", "text": "What?"}], "A"), **columns}


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "idefics3", "gemma3"])
def test_tokens_labels_and_pixels_are_the_processors_own(tmp_path, tmp_path_factory, load, kind):
    examples = mixed_rows(tmp_path)
    dataset = load(examples, kind)
    model_folder = tiny_model(tmp_path_factory.getbasetemp(), kind)
    for index, example in enumerate(examples):
        expected = own_inputs(model_folder, kind, example, tmp_path)
        (sequence,) = dataset[index]
        assert sequence["input_ids"].tolist() == expected["input_ids"][0].tolist()
        assert sequence["labels"].tolist() == expected["labels"][0].tolist()
        torch.testing.assert_close(collate([sequence]).images.get("pixel_values"), expected.get("pixel_values"))


def test_every_format_gives_the_same_row(tmp_path, load):
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    llava = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A"}]
    examples = [
        row(),
        row(image=str(tmp_path / "a.png")),
        row(images='["a.png"]'),
        row(image=(tmp_path / "a.png").as_uri()),
        {"conversations": llava, "image": ".\\a.png"},
        {"instruction": "<image>What?", "output": "A", "images": ["a.png"]},
        {"question": "What?", "answer": "A", "Image": "a.png"},
        row_with_part({"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}}),
        row_with_part({"type": "image_url", "image_url": {"url": url}}),
        row_with_part({"type": "input_image", "image_url": url}),
        row_with_part({"type": "image", "image": "a.png"}),
        row_with_part({"type": "image", "text": None}, images=["a.png"]),
    ]
    dataset = load(examples)
    assert len(dataset) == len(examples)
    assert len(set(dataset.entries["digest"])) == 1
    for index in range(len(dataset)):
        assert np.array_equal(first_image(dataset, index).decode(), noise(84, 56))


def test_parts_and_the_column_keep_their_order(tmp_path, load):
    noise(56, 112).save(tmp_path / "b.png")
    parts = ["<image> or ", {"type": "image", "path": "b.png"}, {"type": "image"}]
    (sequence,) = load([{"messages": exchange(parts, "A"), "images": ["a.png", "a.png"]}])[0]
    assert [image.size for image in sequence["images"]] == [[84, 56], [56, 112], [84, 56]]


@pytest.mark.parametrize("form", ["parquet", "saved"])
@pytest.mark.parametrize("column", ["image", "images"])
def test_image_columns_of_a_hugging_face_dataset(tmp_path, load, column, form):
    value = noise(84, 56) if column == "image" else [noise(84, 56)]
    dataset = datasets.Dataset.from_dict({"question": ["What?"], "answer": ["A"], column: [value]})
    dataset.to_parquet(tmp_path / "set.parquet")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "set")
    (sequence,) = load(tmp_path / ("set" if form == "saved" else "set.parquet"))[0]
    assert np.array_equal(sequence["images"][0].decode(), noise(84, 56))
    assert sequence["input_ids"].tolist() == load([row()])[0][0]["input_ids"].tolist()


def test_media_dir_and_a_registered_image_column(tmp_path, load):
    (tmp_path / "media").mkdir()
    noise(56, 56).save(tmp_path / "media" / "a.png")
    assert first_image(load([row()])).size == [84, 56]
    assert first_image(load([row()], media_dir=str(tmp_path / "media"))).size == [56, 56]
    write_jsonl(tmp_path / "media" / "rows.jsonl", [row(pages=["media/a.png"])])
    entry = {"file_name": "media/rows.jsonl", "columns": {"messages": "messages", "images": "pages"}}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    assert first_image(load("mine", dataset_dir=str(tmp_path))).size == [56, 56]


def page():
    """Grey with a dark top left corner, so that any rotation or flip shows."""
    pixels = np.full((56, 112), 200, np.uint8)
    pixels[:24, :24] = 40
    return Image.fromarray(pixels)


def save_rotated(path):
    tags = Image.Exif()
    tags[0x0112] = 6  # the orientation tag: a viewer rotates it clockwise
    page().rotate(90, expand=True).convert("RGB").save(path, exif=tags, quality=95)


def save_transparent(path):
    image = Image.new("RGBA", page().size, "black")
    image.putalpha(page().point(lambda grey: 255 - grey))
    image.save(path)


def save_16_bit(path):
    Image.fromarray(np.asarray(page()).astype(np.uint16) * 257).save(path)


IMAGE_WRITERS = {
    **dict.fromkeys(["phone.JPG", "turned.png", "turned.webp", "turned.tif"], save_rotated),
    "cmyk.jpeg": lambda path: page().convert("CMYK").save(path, quality=95),
    "palette.GIF": lambda path: page().convert("RGB").quantize(4).save(path),
    "alpha.png": save_transparent,
    **dict.fromkeys(["deep.PNG", "deep.TIFF", "deep.pgm"], save_16_bit),
}


def test_phone_and_scanner_files_look_as_in_a_viewer(tmp_path, load):
    for name, write in IMAGE_WRITERS.items():
        write(tmp_path / name)
    dataset = load([row(image=name) for name in IMAGE_WRITERS])
    for index, name in enumerate(IMAGE_WRITERS):
        (image,) = dataset[index][0]["images"]
        assert image.size == [112, 56], name
        difference = np.asarray(image.decode()) - np.asarray(page().convert("RGB"), int)
        assert np.abs(difference).mean() < 2, name


def test_tokenizing_decodes_no_pixel_and_caches_none(tmp_path, load, monkeypatch):
    noise(900, 900).save(tmp_path / "large.png")
    save_rotated(tmp_path / "phone.jpg")
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    assert len(load([row(image="large.png"), row(image="phone.jpg")])) == 2
    assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*") if file.is_file()) < 10_000


def png_claiming_size(width, height):
    """A one-pixel PNG whose header states this size."""
    file = io.BytesIO()
    noise(1, 1).save(file, "PNG")
    raw = file.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + raw[24:29]
    return raw[:12] + header + struct.pack(">I", zlib.crc32(header)) + raw[33:]


@pytest.mark.parametrize(
    ("bad_row", "message"),
    [
        (row(image="gone.png"), "is missing: there is no .*gone.png. Correct its path, or set media_dir"),
        (row(image="."), "is missing"),
        (row(image="rows.jsonl"), "rows.jsonl cannot be read: its format is unknown"),
        (row(image="data:image/png;base64,AAAA"), "cannot be read"),
        (row(image="huge.png"), "huge.png has more than the limit of 178,956,970 pixels"),
        (row(image="thin.png"), "cannot take .*thin.png, of 3000 x 2"),
        (row(image="http://127.0.0.1:9/a.png"), "is a URL, and nothing .* is ever fetched. Download it"),
        (row(images=[7]), "an image is 7"),
        (row("<image><image>"), r"2 <image> placeholder\(s\) for 1 image"),
        (row("What?"), r"0 <image> placeholder\(s\) for 1 image"),
        (row(images=[]), r"1 <image> placeholder\(s\) for 0 image"),
        (row("<video>", videos=["a.mp4"]), "the row has videos, and only text and images"),
        (row_with_part({"type": "video", "video": "a.mp4"}), "only text and images can be trained"),
        ({"messages": exchange("Draw", [{"type": "image", "image": "a.png"}])}, "an answer holds an image"),
        (row("Say it", "<|image_pad|>", images=[]), "1 image tokens where its images take 0"),
        ({"text": "A page", "image": "a.png"}, "has images, but only plain text"),
    ],
)
def test_a_bad_image_row_is_reported_with_file_and_line(tmp_path, load, bad_row, message):
    (tmp_path / "huge.png").write_bytes(png_claiming_size(20_000, 20_000))
    noise(3000, 2).save(tmp_path / "thin.png")
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}"):
        load([row(), bad_row])
    assert len(load([row(), bad_row], skip_bad_rows=True)) == 1


def test_a_cutoff_never_cuts_through_an_image(load):
    two_images = {"messages": exchange("<image>", "A", "<image>", "B"), "images": ["a.png", "a.png"]}
    dataset = load([two_images])
    image_positions = np.flatnonzero(dataset[0][0]["input_ids"] == dataset.processor.token_id).tolist()
    with pytest.raises(UserError, match=r"line 1: cutoff_len \d+ would cut through .*a.png, which takes 6 tokens"):
        load([two_images], cutoff_len=image_positions[-1])
    assert len(load([two_images], cutoff_len=image_positions[-1] + 1)[0][0]["images"]) == 2
    assert len(load([two_images], cutoff_len=image_positions[6])[0][0]["images"]) == 1


def test_a_cutoff_never_cuts_through_the_tokens_that_follow_gemma3s_start_of_image(load):
    two_images = {"messages": exchange("<image>", "A", "<image>", "B"), "images": ["a.png", "a.png"]}
    dataset = load([two_images], "gemma3")
    soft_token_id = dataset.processor.hf_processor.tokenizer.convert_tokens_to_ids("<image_soft_token>")
    last_position = int(np.flatnonzero(dataset[0][0]["input_ids"] == soft_token_id)[-1])
    with pytest.raises(UserError, match=r"would cut through .*a.png, which takes 4 tokens"):
        load([two_images], "gemma3", cutoff_len=last_position)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3", "gemma4-31b", "mistral3"])
def test_the_image_inputs_for_generation_are_the_processors_own(tmp_path, tmp_path_factory, load, kind):
    two_images = mixed_rows(tmp_path)[2]
    dataset = load([two_images], kind)
    expected = own_inputs(tiny_model(tmp_path_factory.getbasetemp(), kind), kind, two_images, tmp_path)
    inputs = dataset.processor.pixels(dataset[0][0]["images"], expected["input_ids"])
    names = expected.keys() - {"input_ids", "attention_mask", "labels"}
    torch.testing.assert_close(inputs, {name: expected[name] for name in names})


def test_mask_history_drops_an_early_image_with_its_turn(tmp_path, load):
    noise(56, 56).save(tmp_path / "b.png")
    two_images = {"messages": exchange("<image>", "A", "<image>", "B"), "images": ["a.png", "b.png"]}
    (sequence,) = load([two_images], mask_history=True, cutoff_len=40)[0]
    assert [image.size for image in sequence["images"]] == [[56, 56]]


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "idefics3"])
def test_image_tokens_are_never_trained(load, kind):
    dataset = load([row()], kind, train_on_prompt=True)
    labels = dataset[0][0]["labels"]
    trained = dataset.processor.hf_processor.decode(labels[labels != -100]).replace("\n", "")
    assert trained == "<|im_start|>userWhat?<|im_end|><|im_start|>assistantA<|im_end|>"


def test_a_typed_image_token_in_a_question_is_text(load):
    dataset = load([row("<|image_pad|><image>")])
    assert np.count_nonzero(dataset[0][0]["input_ids"] == dataset.processor.token_id) == 3 * 2


def test_a_text_model_or_template_refuses_images(tmp_path, load):
    (tmp_path / "text.jinja").write_text(byte_tokenizer().chat_template)
    with pytest.raises(UserError, match=r"line 1: the chat template writes <\|image_pad\|> 0 time"):
        load([row()], chat_template=str(tmp_path / "text.jinja"))
    settings = Settings(dataset=(str(tmp_path / "rows.jsonl"),), token_cache_dir=str(tmp_path / "cache"))
    with pytest.raises(UserError, match="line 1: the row has images, and this model takes only text"):
        data.load(settings, byte_tokenizer())


def test_the_cache_and_the_runs_identity_follow_the_images(tmp_path, load):
    first = load([row()]).fingerprint
    moved = tmp_path / "moved"
    moved.mkdir()
    for name in ("rows.jsonl", "a.png"):
        shutil.copy(tmp_path / name, moved)
    assert load(moved / "rows.jsonl").fingerprint == first
    noise(84, 56, seed=1).save(moved / "a.png")
    assert load(moved / "rows.jsonl").fingerprint != first
    assert load([row()]).fingerprint == first
    assert load([row()], image_max_pixels=56 * 56).lengths[0] < load([row()]).lengths[0]
    (tmp_path / "a.png").rename(tmp_path / "b.png")
    with pytest.raises(UserError, match="is missing"):
        load([row()])
    assert len(load([row(), row(image="b.png")], skip_bad_rows=True)) == 1
    shutil.copy(tmp_path / "b.png", tmp_path / "a.png")
    assert len(load([row(), row(image="b.png")], skip_bad_rows=True)) == 2


def test_workers_give_what_one_process_gives(tmp_path, load, monkeypatch):
    examples = mixed_rows(tmp_path) * 2
    alone = load(examples, preprocessing_num_workers=1)
    monkeypatch.setattr(tokenization, "CHUNK_CHARACTERS", 1)
    forked = load(examples, preprocessing_num_workers=2, token_cache_dir=str(tmp_path / "other"))
    assert forked.fingerprint == alone.fingerprint
    assert forked.metadata["image_stamps"] == alone.metadata["image_stamps"]


def test_a_damaged_eval_image_is_reported_before_step_1(tmp_path, load):
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:500])
    eval_file = write_jsonl(tmp_path / "eval.jsonl", [row(image="cut.png")])
    with pytest.raises(UserError, match=r"eval.jsonl, line 1: the image .*cut.png is damaged"):
        load([row()], eval_dataset=(str(eval_file),))


def test_preview_shows_the_limits_and_counts_image_tokens(tmp_path, load, capsys):
    load([row()], preview=1, preview_file=str(tmp_path / "preview.jsonl"))
    printed = capsys.readouterr().out
    assert "Images are resized to between 1,024 and 12,544 pixels" in printed
    assert "<|vision_start|><|image_pad|>*6<|vision_end|>What?" in printed
    assert json.loads((tmp_path / "preview.jsonl").read_text())["images"] == [str(tmp_path / "a.png")]


def test_the_preview_file_of_rows_with_images_is_valid_input(tmp_path, load):
    embedded = "data:image/png;base64," + base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    rows = [row(), row(images=[embedded])]
    load(rows, preview_file=str(tmp_path / "preview.jsonl"))
    again = load(tmp_path / "preview.jsonl")
    assert again.fingerprint == load(rows).fingerprint
    assert first_image(again, 1).tokens == 6


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_qwens_own_templates_give_the_ids_of_apply_chat_template(load, name):
    template = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"
    question = [{"type": "text", "text": "Look:\n"}, {"type": "image"}, {"type": "text", "text": " What?"}]
    messages = exchange(question, "A", [{"type": "image"}], "B")
    dataset = load([{"messages": messages, "images": ["a.png"] * 2}], chat_template=str(template))
    processor = dataset.processor.hf_processor
    (sequence,) = dataset[0]
    text = processor.apply_chat_template(messages, chat_template=template.read_text())
    assert sequence["input_ids"].tolist() == processor(text=text, images=[noise(84, 56)] * 2)["input_ids"][0]
    assert processor.decode(sequence["labels"][sequence["labels"] != -100]) == "A<|im_end|>B<|im_end|>"


def test_the_limits_override_those_in_a_released_processors_config(tmp_path, tmp_path_factory):
    model = shutil.copytree(tiny_model(tmp_path_factory.getbasetemp()), tmp_path / "model")
    (model / "processor_config.json").unlink()
    classes = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2_5_VLProcessor"}
    (model / "preprocessor_config.json").write_text(json.dumps(classes | {"min_pixels": 3136, "max_pixels": 12845056}))
    processor = model_setup.load_tokenizer(Settings(model_name_or_path=str(model)))
    processor.save_pretrained(tmp_path / "final")
    for candidate in (processor, AutoProcessor.from_pretrained(tmp_path / "final")):
        assert candidate.image_processor(noise(1000, 1000))["image_grid_thw"].tolist() == [[1, 54, 54]]  # 756 x 756


def test_a_second_start_reads_no_image(load, monkeypatch):
    first = load([row()])
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("read again"))
    assert load([row()]).fingerprint == first.fingerprint
