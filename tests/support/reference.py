"""What every run must equal: plain PyTorch, each row alone through Transformers' own forward pass."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from data import rows_of_step


def encode(tokenizer, messages):
    """ChatML written out by hand, so that the masks owe nothing to data.py."""
    ids, labels = [], []
    for message in messages:
        pieces = (f"<|im_start|>{message['role']}\n", message["content"] + "<|im_end|>", "\n")
        for piece, trained in zip(pieces, (False, message["role"] == "assistant", False), strict=True):
            tokens = tokenizer.encode(piece, add_special_tokens=False)
            ids += tokens
            labels += tokens if trained else [-100] * len(tokens)
    return torch.tensor([ids]), torch.tensor([labels])


def mean_loss(model, rows):
    counts = [int((labels[0, 1:] != -100).sum()) for _, labels in rows]
    losses = [model(input_ids=ids.to(model.device), labels=labels.to(model.device)).loss for ids, labels in rows]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def every_projection(model):
    """LoraConfig's arguments for `lora_target: all`. On a mixture of experts, "all-linear" means other things."""
    experts = [name for name, weight in model.named_parameters() if ".experts." in name and weight.ndim == 3]
    if not experts:
        return {"target_modules": "all-linear"}
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    projections = [name for name in linears if "proj" in name and ".router" not in name]
    return {"target_modules": projections, "target_parameters": experts}


def plain_loop(
    folder,
    conversations,
    steps,
    batch,
    rate,
    lora=None,
    decay=0.0,
    warmup=0,
    seed=42,
    groups=None,
    working=None,
    **loading,
):
    """The losses, the gradient norms and the trained model. `lora` holds LoraConfig's arguments.

    With a `working` dtype, the passes run on a copy of the weights in it, and the optimizer on the fp32 originals.
    """
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = [encode(tokenizer, messages) for messages in conversations]
    model = AutoModelForCausalLM.from_pretrained(folder, **loading)
    for each in model.parameters() if working else ():  # the masters start from the weights as they are loaded
        each.data = each.data.to(working).float()
    if lora is not None:
        torch.manual_seed(seed)
        model = get_peft_model(model, LoraConfig(**{"r": 16, "lora_alpha": 32} | every_projection(model) | lora))
    trained = [each for each in model.train().parameters() if each.requires_grad]
    by_shape = [
        {"params": [each for each in trained if each.ndim > 1], "weight_decay": decay},
        {"params": [each for each in trained if each.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups(model) if groups else by_shape, lr=rate)
    schedule = get_scheduler("cosine", optimizer, warmup, steps)
    losses, norms = [], []
    for step in range(1, steps + 1):
        twin = copy.deepcopy(model) if working else model
        for each in twin.parameters() if working else ():
            each.data = each.data.to(working)
        loss = mean_loss(twin, [rows[index] for index in rows_of_step(step, len(rows), batch, seed)])
        loss.backward()
        for original, each in zip(model.parameters(), twin.parameters(), strict=True) if working else ():
            original.grad = None if each.grad is None else each.grad.float()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, norms, model
