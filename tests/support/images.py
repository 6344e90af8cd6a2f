"""Tiny image-text models, rows of pictures, and the plain loop that a run on them must equal."""

import functools
import json
import re

import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, get_scheduler

from data import rows_of_step
from support.families import ALTERNATING_WINDOW, FAMILIES
from support.harness import SIZES, byte_tokenizer, run_train, write_ds_config
from zeroloop.model.recurrent import keep_transformers_off_fla

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
STEPS, BATCH, RATE = 4, 3, 2e-4
MAX_PIXELS = 112 * 112
TEXT = SIZES | {"vocab_size": 320, "max_position_embeddings": 2048}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "initializer_range": 0.1}
QWEN_TOWER = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "intermediate_size": 44}  # gets padded
PLAIN_TOWER = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 56, "patch_size": 14}
THREE_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
WRITTEN = {
    "qwen2_5_vl": QWEN_IMAGE,
    "qwen3_vl": QWEN_IMAGE,
    "qwen3_5": QWEN_IMAGE,
    "qwen3_5_moe": QWEN_IMAGE,
    "idefics3": "<image>",
    "gemma3": "<start_of_image>",
    "gemma4-e2b": "<|image|>",
    "gemma4-26b-a4b": "<|image|>",
    "gemma4-31b": "<|image|>",
    "mistral3": "[IMG]",
}


def template(image):
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{{ '" + image + "' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def tiny_parts(kind):
    """The processor and the config's arguments."""
    tokenizer, chat = byte_tokenizer(), {"chat_template": template(WRITTEN[kind])}

    def add(*tokens):
        tokenizer.add_tokens(list(tokens), special_tokens=True)
        return tokenizer.convert_tokens_to_ids(list(tokens))

    if kind == "idefics3":
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
        image, *_ = add("<image>", "<fake_token_around_image>", "<global-img>", *tiles)
        images = transformers.Idefics3ImageProcessor(size={"longest_edge": 224}, max_image_size={"longest_edge": 56})
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, **chat)
        text = TEXT | {"model_type": "llama"}
        return processor, {"text_config": text, "vision_config": PLAIN_TOWER, "image_token_id": image}
    if kind == "gemma3":
        names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        *_, image = add(*names.values())
        tokenizer._set_model_specific_special_tokens(names)
        images = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
        processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4, **chat)
        text = TEXT | ALTERNATING_WINDOW | {"head_dim": 8}
        parts = {"text_config": text, "vision_config": PLAIN_TOWER | {"vision_use_head": False}}
        return processor, parts | {"image_token_index": image, "mm_tokens_per_image": 4}
    if kind == "mistral3":
        image, *_ = add("[IMG]", "[IMG_BREAK]", "[IMG_END]")
        images = transformers.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=14)
        processor = transformers.PixtralProcessor(images, tokenizer, patch_size=14, spatial_merge_size=2, **chat)
        text = TEXT | {"model_type": "ministral3", "head_dim": 8}
        tower = PLAIN_TOWER | {"model_type": "pixtral", "image_size": 112, "head_dim": 16}
        return processor, {"text_config": text, "vision_config": tower, "image_token_index": image}
    if kind.startswith("gemma4"):
        return gemma4_parts(kind, tokenizer, chat)
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    ids = dict(zip(names, add("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"), strict=True))
    images, text = transformers.Qwen2VLImageProcessor(), TEXT | {"rope_parameters": dict(THREE_AXES)}
    if kind == "qwen2_5_vl":
        processor = transformers.Qwen2_5_VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor(), **chat)
        tower = QWEN_TOWER | {"window_size": 56, "fullatt_block_indexes": [1]}
    else:
        processor = transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), **chat)
        tower = QWEN_TOWER | {"patch_size": 14, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        text |= {"head_dim": 8}
        if kind.startswith("qwen3_5"):
            text |= FAMILIES["qwen3.5-moe" if kind == "qwen3_5_moe" else "qwen3.5"]
            del text["kind"], tower["deepstack_visual_indexes"]
    return processor, {"text_config": text, "vision_config": tower, **ids}


def gemma4_parts(kind, tokenizer, chat):
    """E2B has an audio tower too. In the larger ones, the tokens of an image see one another."""
    markers = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"}
    markers |= {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"}
    tokenizer.add_tokens(list(markers.values()), special_tokens=True)
    tokenizer._set_model_specific_special_tokens({f"{name}_token": text for name, text in markers.items()})
    tokenizer.pad_token = tokenizer.eos_token
    processor = transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(patch_size=2, max_soft_tokens=70),
        tokenizer=tokenizer,
        video_processor=transformers.Gemma4VideoProcessor(),
        **chat,
    )
    text = TEXT | FAMILIES[kind] | {"pad_token_id": 0, "vocab_size_per_layer_input": TEXT["vocab_size"]}
    del text["kind"]
    tower = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    tower |= {"patch_size": 2, "position_embedding_size": 128}
    config = {"text_config": text, "vision_config": tower, "video_token_id": processor.video_token_id}
    for name in ("image", "audio"):
        config[f"{name}_token_id"] = tokenizer.convert_tokens_to_ids(markers[name])
    if kind == "gemma4-e2b":
        config["audio_config"] = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config["audio_config"]["output_proj_dims"] = 32
    else:
        text["use_bidirectional_attention"] = "vision"
    return processor, config


@functools.cache
def tiny_model(root, kind="qwen2_5_vl"):
    processor, arguments = tiny_parts(kind)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind.split("-")[0], **arguments))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():  # ones and zeros would hide a mistake
                parameter += 0.1 * torch.randn_like(parameter)
    keep_transformers_off_fla(model)  # the references run on the CPU, where Transformers 5.20 would call fla-core
    model.save_pretrained(root / kind)
    processor.save_pretrained(root / kind)
    return root / kind


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def exchange(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def mixed_rows(folder):
    """With no image, one and several, of many shapes, and some larger than MAX_PIXELS."""
    for number, size in enumerate([(56, 56), (140, 60), (60, 200), (300, 220), (90, 90)]):
        noise(*size, number).save(folder / f"{number}.png")
    rows = [
        (exchange("<image>What is it?", "red"), [0]),
        (exchange("No picture here, only a rather long question.", "one two three"), []),
        (exchange("This <image> or this <image>?", "the second"), [1, 2]),
        (exchange("Hello", "blue"), []),
        (exchange("First: <image>", "green", "And now?\n<image>", "two greens"), [3, 4]),
        (exchange("Count", "one", "On", "two"), []),
        (exchange("<image><image>", "twins"), [2, 2]),
    ]
    return [{"messages": messages, "images": [f"{number}.png" for number in images]} for messages, images in rows]


def own_processor(model, kind):
    processor = AutoProcessor.from_pretrained(model)
    if kind.startswith(("gemma4", "mistral3")):  # their own limits are within MAX_PIXELS
        return functools.partial(processor, return_tensors="pt"), processor.tokenizer
    sizes = {"idefics3": {"longest_edge": 112}, "gemma3": {"height": 56, "width": 56}}
    size = sizes.get(kind, {"shortest_edge": 32 * 32, "longest_edge": MAX_PIXELS})
    return functools.partial(processor, size=size, return_tensors="pt"), processor.tokenizer


def own_inputs(model, kind, row, folder):
    """ChatML written out by hand, through the model's own processor; so they owe nothing to data.py."""
    process, tokenizer = own_processor(model, kind)
    text = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in row["messages"])
    images = [Image.open(folder / name).convert("RGB") for name in row["images"]]
    inputs = process(text=[text.replace("<image>", WRITTEN[kind])], images=[images] if images else None)
    ids, opening = inputs["input_ids"][0].tolist(), tokenizer.encode("<|im_start|>assistant\n")
    labels = torch.full_like(inputs["input_ids"], -100)
    for start in range(len(opening), len(ids)):
        if ids[start - len(opening) : start] == opening:
            end = ids.index(tokenizer.eos_token_id, start) + 1
            labels[0, start:end] = inputs["input_ids"][0, start:end]
    return {**inputs, "labels": labels}


def mean_loss(model, rows):
    counts = [int((row["labels"] != -100).sum()) for row in rows]
    return sum(model(**row).loss * count for row, count in zip(rows, counts, strict=True)) / sum(counts)


def plain_loop(folder, rows, steps, batch, rate, lora, tower, projector):
    """The losses, the gradient norms and the trained model, from each row alone."""
    model = AutoModelForImageTextToText.from_pretrained(folder)

    def is_trained(name):
        if any(word in name for word in ("merger", "connector", "projector", "embed_vision")):
            return projector
        return tower or not any(word in name for word in ("visual", "vision", "audio"))

    if lora:
        linear = [name for name, each in model.named_modules() if type(each) is torch.nn.Linear and name != "lm_head"]
        projections = [name for name in linear if is_trained(name) and not re.search("router|expert_gate", name)]
        experts = [name for name, weight in model.named_parameters() if ".experts." in name and weight.ndim == 3]
        torch.manual_seed(42)
        config = LoraConfig(r=16, lora_alpha=32, target_modules=projections, target_parameters=experts or None)
        model = get_peft_model(model, config)
    else:
        for name, each in model.named_parameters():
            each.requires_grad_(is_trained(name))
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=rate, weight_decay=0.0)
    schedule, losses, norms = get_scheduler("cosine", optimizer, 0, steps), [], []
    for step in range(1, steps + 1):
        for each in trained:  # in a step without images, the tower's gradient is zero and not absent
            each.grad = torch.zeros_like(each)
        loss = mean_loss(model, [rows[index] for index in rows_of_step(step, len(rows), batch, 42)])
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses, norms, model


def run(folder, model, ranks=1, stage=1, before=None, **settings):
    usual = {
        "model_name_or_path": model,
        "dataset": "rows.jsonl",
        "deepspeed": write_ds_config(folder, stage),
        "image_max_pixels": MAX_PIXELS,
        "max_steps": STEPS,
        "global_batch_size": BATCH,
        "learning_rate": RATE,
        "logging_steps": 1,
        "output_dir": "out",
        "token_cache_dir": "cache",
    }
    return run_train(folder, ranks, before, **usual | settings)
