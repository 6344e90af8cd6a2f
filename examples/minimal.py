"""Fine-tune a chat model on the bare DeepSpeed engine, in one file that you can copy.

    python examples/minimal.py    # LoRA on SmolLM2-135M-Instruct with the quick start's data; a CPU will do
    deepspeed --num_gpus 8 examples/minimal.py --model_name_or_path Qwen/Qwen2.5-7B-Instruct \\
        --dataset chats.jsonl --finetuning_type full --deepspeed ds_configs/zero3.json --output_dir runs/chats

Run the same command again to resume. On several nodes, output_dir must be on a shared file system.

train.py takes the same steps, and adds sequence packing, fused kernels, gradient checkpointing, 4 bits, evaluation,
more data formats and templates, images, mixtures of experts, and verified checkpoints that resume on other hardware.
"""

import argparse
import hashlib
import json
import math
import os
import re
from datetime import date
from functools import partial
from pathlib import Path

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations.deepspeed import HfDeepSpeedConfig

ROOT = Path(__file__).resolve().parents[1]
IGNORE_INDEX = -100  # the label of a token that is not trained
DATE = date(2026, 1, 1)  # what chat templates are told is today, so that a resume sees the same tokens
EMPTY_REASONING = "<think>\n\n</think>"  # Qwen3's template opens an answer with this
Row = tuple[torch.Tensor, torch.Tensor]  # input_ids and the labels that they predict, both (seq_len,)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    flags = json.dumps(vars(args) | {"local_rank": None}, default=str, indent=2)
    flags_file = args.output_dir / "flags.json"  # DeepSpeed would resume any run's checkpoint, so we check whose it is
    if any(args.output_dir.glob("*/")) and not (flags_file.exists() and flags_file.read_text() == flags):
        raise SystemExit(f"{args.output_dir} holds a run with other flags. Repeat them, or change --output_dir.")

    device = init_distributed()
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    rows = load_rows(args.dataset, tokenizer, args.cutoff_len or tokenizer.model_max_length)
    total_steps = args.max_steps or args.num_train_epochs * math.ceil(len(rows) / args.global_batch_size)

    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16  # most CPUs are very slow in bf16
    ds_config = build_ds_config(args.deepspeed, dtype)
    model = build_model(args, ds_config, dtype)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # Torch's AdamW needs no compiler, unlike the one that an "optimizer" section in the config would build.
    optimizer = torch.optim.AdamW(trainable, weight_decay=0.0, fused=True)
    # The engine shards the optimizer's state (ZeRO-1), the gradients too (ZeRO-2), or the weights as well (ZeRO-3).
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)

    if rank == 0:
        args.output_dir.mkdir(parents=True, exist_ok=True)
        flags_file.write_text(flags)
    last_step = 0
    if (args.output_dir / "latest").exists():  # DeepSpeed names the newest complete checkpoint in this file
        # Each rank loads its own shard. The load is not strict because frozen weights were not saved.
        _, client_state = engine.load_checkpoint(args.output_dir, load_module_strict=False)
        last_step = client_state["step"]

    # The rows, the learning rate and dropout depend on the step number alone, so a resume restores none of them.
    for step in range(last_step + 1, total_steps + 1):
        batch = rows_of_step(rows, step, args.global_batch_size, args.seed)
        # The learning rate decays along a cosine. The optimizer has one parameter group.
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 + math.cos(math.pi * (step - 1) / total_steps)) / 2
        torch.manual_seed(args.seed + step * world_size + rank)

        # Dividing by the whole step's target tokens weighs each token alike, however the rows fall to the ranks.
        global_target_tokens = sum(int((labels != IGNORE_INDEX).sum()) for _, labels in batch)
        loss = torch.zeros((), device=device)
        # One row is one micro-batch, so nothing is padded. ZeRO communicates in every pass, so all ranks must run
        # equally many: a rank that is out of rows runs a filler row with zero weight.
        for index in range(rank, math.ceil(len(batch) / world_size) * world_size, world_size):
            weight = 1.0 if index < len(batch) else 0.0
            input_ids, labels = batch[index % len(batch)]
            # Calling the engine, not the model, lets DeepSpeed prepare for the backward pass.
            logits = engine(input_ids=input_ids[None].to(device), use_cache=False).logits[0]  # (seq_len, vocab_size)
            summed_loss = F.cross_entropy(logits.float(), labels.to(device), ignore_index=IGNORE_INDEX, reduction="sum")
            micro_loss = weight * summed_loss / global_target_tokens
            # DeepSpeed averages gradients over the ranks, and we want their sum: hence the world size.
            # The loss is already normalised, so it must not be divided by gradient_accumulation_steps ("gas").
            engine.backward(micro_loss * world_size, scale_wrt_gas=False)
            loss += micro_loss.detach()
        engine.step()  # clips the accumulated gradients, updates the weights and zeroes the gradients

        dist.all_reduce(loss)
        if rank == 0:
            print(f"step {step}/{total_steps}  loss {loss.item():.6f}", flush=True)
        if step % args.save_steps == 0 or step == total_steps:
            # Every rank must call this: each writes its shard of the fp32 master weights and of Adam's state.
            engine.save_checkpoint(args.output_dir, client_state={"step": step}, exclude_frozen_parameters=True)

    save_final(model, tokenizer, args.output_dir / "final")
    dist.destroy_process_group()


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model_name_or_path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", type=Path, default=ROOT / "recipes/quickstart/train.jsonl")
    parser.add_argument("--cutoff_len", type=int, help="default: the tokenizer's model_max_length")
    parser.add_argument("--deepspeed", type=Path, default=ROOT / "ds_configs/zero2.json")
    parser.add_argument("--finetuning_type", choices=["lora", "full"], default="lora")
    parser.add_argument("--lora_rank", type=int, default=16)
    parser.add_argument("--global_batch_size", type=int, default=16, help="rows in a step, over all ranks")
    parser.add_argument("--num_train_epochs", type=int, default=3)
    parser.add_argument("--max_steps", type=int, help="overrides num_train_epochs")
    parser.add_argument("--learning_rate", type=float, help="default: 2e-4 for LoRA, 2e-5 for full")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--save_steps", type=int, default=500)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/minimal"))
    parser.add_argument("--local_rank", type=int, help="passed by the launcher, which also sets LOCAL_RANK")
    args = parser.parse_args(argv)
    if args.learning_rate is None:
        args.learning_rate = 2e-4 if args.finetuning_type == "lora" else 2e-5
    return args


def init_distributed() -> torch.device:
    """Join the other ranks, and return this rank's device."""
    if "RANK" not in os.environ:  # no launcher has set these, so this process is the only rank
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if deepspeed.get_accelerator().device_name() == "cpu":
        device = torch.device("cpu")
        # DeepSpeed would compile this optional op, which takes a minute with a compiler and crashes without one.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    else:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # This makes the process group. ZeRO-3 needs it early, to shard the model as it is loaded.
    deepspeed.init_distributed("gloo" if device.type == "cpu" else "nccl")
    return device


def build_ds_config(path: Path, dtype: torch.dtype) -> dict:
    """The file chooses the ZeRO stage and offload. The keys added here are those that the loop relies on."""
    ds_config = json.loads(path.read_text())
    if "nvme_path" in json.dumps(ds_config):
        raise SystemExit("DeepSpeed resumes NVMe offload wrongly. Use train.py, or offload to the CPU.")
    # The loop decides where a step ends: any number of backward calls, then one engine.step().
    ds_config["managed_gradient_accumulation"] = False
    ds_config["train_micro_batch_size_per_gpu"] = 1  # DeepSpeed demands a size, though the loop makes the batches
    ds_config["gradient_clipping"] = 1.0  # only the engine can clip, since the norm spans all ranks' shards
    ds_config["zero_force_ds_cpu_optimizer"] = False  # offload would otherwise refuse a torch optimizer
    if dtype == torch.bfloat16:
        ds_config["bf16"] = {"enabled": True}  # the passes run in bf16, and the optimizer keeps fp32 master weights
        ds_config["data_types"] = {"grad_accum_dtype": "fp32"}  # a sum in bf16 would round small gradients away
    return ds_config


def build_model(args: argparse.Namespace, ds_config: dict, dtype: torch.dtype) -> PreTrainedModel | PeftModel:
    # Under ZeRO-3, Transformers shards the weights as it loads them, but only while this object is alive.
    hf_ds_config = HfDeepSpeedConfig(ds_config)
    model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path, dtype=dtype)
    del hf_ds_config
    if args.finetuning_type == "lora":
        torch.manual_seed(args.seed)  # the adapters start alike on all ranks and ZeRO stages
        alpha = 2 * args.lora_rank
        lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=args.lora_rank, lora_alpha=alpha)
        model = get_peft_model(model, lora, autocast_adapter_dtype=False)  # DeepSpeed wants one dtype throughout
    return model.train()


def load_rows(path: Path, tokenizer: PreTrainedTokenizerBase, cutoff_len: int) -> list[Row]:
    """Read lines like {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}."""
    rows = []
    for row_number, line in enumerate(filter(bytes.strip, path.read_bytes().splitlines()), start=1):
        try:
            input_ids, labels = tokenize_and_mask(json.loads(line), tokenizer)
        except ValueError as error:
            raise SystemExit(f"{path}, row {row_number}: {error}. Use train.py, which handles more.") from None
        labels = labels[1:cutoff_len]  # each position predicts the next token
        if (labels != IGNORE_INDEX).any():  # a row whose answers were all cut off is dropped
            rows.append((input_ids[: len(labels)], labels))
    if not rows:
        raise SystemExit(f"{path} has no answer within a row's first {cutoff_len} tokens. Check it, and --cutoff_len.")
    return rows


def tokenize_and_mask(example: dict, tokenizer: PreTrainedTokenizerBase) -> tuple[torch.Tensor, torch.Tensor]:
    """Label the tokens that each answer adds to its prompt, through the end-of-turn token, or raise if inexact."""
    messages = example.get("messages")
    if not messages or example.keys() & {"system", "tools", "images"}:
        raise ValueError("the row is not just a list of messages")
    template = re.sub(r"strftime_now\((.+?)\)", lambda call: DATE.strftime(call[1]), tokenizer.get_chat_template())
    render = partial(tokenizer.apply_chat_template, chat_template=template, tokenize=False)
    encode = partial(tokenizer.encode, add_special_tokens=False)  # the template writes the special tokens
    special_ids = {token_id for token, token_id in tokenizer.get_added_vocab().items() if token.strip()}
    text = render(messages)
    input_ids = encode(text)
    labels = [IGNORE_INDEX] * len(input_ids)
    for index, message in enumerate(messages):
        if message.keys() != {"role", "content"} or message["role"] not in ("system", "user", "assistant"):
            raise ValueError("a message needs a role (system, user or assistant), a content, and nothing else")
        content = message["content"].strip()
        if not content or content not in text or special_ids.intersection(encode(content)):
            raise ValueError("a message is empty, holds a special token, or is left out by the chat template")
        if message["role"] == "assistant":
            prompt = render(messages[:index], add_generation_prompt=True)
            answered = render(messages[: index + 1]).rstrip()  # a newline after the end-of-turn token is not trained
            prompt_ids = encode(prompt)
            answered_ids = encode(answered)
            start, end = len(prompt_ids), len(answered_ids)
            if input_ids[:start] != prompt_ids or input_ids[:end] != answered_ids:
                raise ValueError("the chat template rewrites earlier turns, or a token spans a prompt and its answer")
            end_of_turn = tokenizer.convert_ids_to_tokens(answered_ids[-1])
            answer = answered[len(prompt) :].removeprefix(EMPTY_REASONING).removesuffix(end_of_turn)
            if answered_ids[-1] not in special_ids or answer.strip() != content:
                raise ValueError("the chat template does not write an answer as its text and one end-of-turn token")
            labels[start:end] = input_ids[start:end]
    return torch.tensor(input_ids), torch.tensor(labels)


def rows_of_step(rows: list[Row], step: int, batch_size: int, seed: int) -> list[Row]:
    """A step's global batch. Steps count from 1, and an epoch's last step may be short."""
    epoch, position = divmod(step - 1, math.ceil(len(rows) / batch_size))
    # To shuffle, a hash gives each row an 8-byte sort key. NumPy's generators could change between releases.
    sort_keys = np.frombuffer(hashlib.shake_128(f"epoch {epoch} seed {seed}".encode()).digest(8 * len(rows)), "<u8")
    order = np.argsort(sort_keys, kind="stable")
    return [rows[index] for index in order[position * batch_size : (position + 1) * batch_size]]


def save_final(model: PreTrainedModel | PeftModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Write a model or an adapter that plain Transformers or PEFT opens. Every rank must call this."""
    persistent = model.state_dict().keys()
    state_dict = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            # Under ZeRO-3 a rank holds only a slice of each weight. Gathering one at a time bounds the GPU's memory.
            with deepspeed.zero.GatheredParameters([parameter]):
                if dist.get_rank() == 0:
                    state_dict[name] = parameter.detach().to("cpu", copy=True)
    if dist.get_rank() == 0:
        model.save_pretrained(folder, state_dict=state_dict)
        tokenizer.save_pretrained(folder)
        print(f"Saved {folder}")


if __name__ == "__main__":
    main()
