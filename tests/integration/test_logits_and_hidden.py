"""A loss on the logits and on the hidden states, and the accuracy, against plain PyTorch on each path and stage."""

import pytest
import torch
from safetensors.torch import load_file
from support import reference
from support.harness import byte_tokenizer, conversations, final_weights, logged, write_rows
from support.runs import BATCH, RATE, ROWS, Job, patch
from transformers import AutoConfig

import train
from zeroloop.config import UserError
from zeroloop.model.head import MAP_CHUNK_DIVISOR, Head
from zeroloop.model.log_prob_model import LogProbModel

STEPS = 3  # the third has two rows
HELD_OUT = conversations(3, seed=1)  # so that one of two ranks runs filler
CHUNK = 7  # targets, so that the ranks have different numbers of chunks


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def in_small_chunks(original, model, plan):
    original(model, plan)
    model.head.chunk_logits = CHUNK * model.base.config.vocab_size * MAP_CHUNK_DIVISOR


def margin(logits, targets):
    return logits.logsumexp(-1).square() - logits.gather(1, targets[:, None]).squeeze(1)


def at_targets(model, rows):
    """The logits, the final hidden states and the targets, from Transformers' own forward pass on each row."""
    parts = []
    for ids, labels in rows:
        output = model(input_ids=ids, output_hidden_states=True)
        is_target = labels[0, 1:] != -100
        parts.append(
            [values[is_target] for values in (output.logits[0, :-1], output.hidden_states[-1][0, :-1], ids[0, 1:])]
        )
    return map(torch.cat, zip(*parts, strict=True))


@pytest.mark.parametrize(
    ("kind", "tuning", "layout", "path", "with_log_probs"),
    [
        ("gemma3_text", "full", {"stage": 1}, "fused layers", True),  # with a soft cap and a tied head
        ("olmo3", "full", {"stage": 2, "ranks": 2}, "fused blocks", False),
        ("llama", "full", {"stage": 3, "ranks": 2}, "fused layers", False),
        slow("gpt2", "lora", {"stage": 3, "ranks": 2, "offload": True}, "sequence packing", True),
        slow("gemma3_text", "full", {"stage": 3, "ranks": 2, "reference_mode": True}, None, True),
    ],
)
def test_a_loss_on_logits_and_hidden_states(tmp_path, models, monkeypatch, kind, tuning, layout, path, with_log_probs):
    def with_margin(original, model, batch, map_logits=None):
        return original(model, batch, map_logits or (lambda logits, chunk: margin(logits, batch.targets[chunk])))

    def own_loss(original, output, batch):
        loss = output.mapped.sum() + output.hidden[:, ::2].square().sum()
        return loss + original(output, batch) if with_log_probs else loss

    def plain_loss(model, rows):
        logits, hidden, targets = at_targets(model, rows)
        loss = (margin(logits, targets) + hidden[:, ::2].square().sum(1)).mean()
        return loss + torch.nn.functional.cross_entropy(logits, targets) if with_log_probs else loss

    layers = {"layer_types": ["full_attention"]} if kind == "gemma3_text" else {}
    folder = models(kind, num_hidden_layers=1, **layers)
    monkeypatch.setattr(reference, "mean_loss", plain_loss)
    losses, norms, model = reference.plain_loop(folder, ROWS, STEPS, BATCH, RATE, lora={} if tuning == "lora" else None)

    job = Job(tmp_path, folder, finetuning_type=tuning, max_steps=STEPS, micro_batch_tokens=150, **layout)
    hooks = patch(LogProbModel, "forward", with_margin), patch(LogProbModel, "apply_plan", in_small_chunks)
    output = job.run(*hooks, patch(train, "summed_loss", own_loss))
    assert path in output.split("\nwithout")[0] if path else "\nfast " not in output
    assert logged(job.out) == pytest.approx(losses, rel=1e-5)
    assert logged(job.out, "grad_norm") == pytest.approx(norms, rel=1e-4)
    model.save_pretrained(tmp_path / "expected")
    (expected,) = map(load_file, (tmp_path / "expected").glob("*.safetensors"))
    torch.testing.assert_close(final_weights(job.out), expected, atol=3e-5, rtol=0)


@pytest.mark.parametrize("layout", [{"reference_mode": True}, {"stage": 3, "ranks": 2}])
def test_eval_accuracy_is_the_share_of_targets_that_are_likeliest(tmp_path, models, layout):
    folder = models(num_hidden_layers=1)
    _, _, model = reference.plain_loop(folder, ROWS, STEPS, BATCH, 0.02)
    logits, _, targets = at_targets(model, [reference.encode(byte_tokenizer(), row) for row in HELD_OUT])
    accuracy = (logits.argmax(-1) == targets).float().mean().item()
    assert 0.02 < accuracy < 0.9

    held_out = write_rows(tmp_path / "held_out.jsonl", HELD_OUT)
    job = Job(tmp_path, folder, finetuning_type="full", max_steps=STEPS, learning_rate=0.02, eval_dataset=held_out)
    job.run(patch(LogProbModel, "apply_plan", in_small_chunks), compute_accuracy=True, **layout)
    assert logged(job.out, "eval_accuracy") == pytest.approx([accuracy], abs=1e-6)


@pytest.fixture
def head():
    head = Head(torch.nn.Linear(8, 50), AutoConfig.for_model("llama"))
    head.chunk_logits = CHUNK * 50 * MAP_CHUNK_DIVISOR
    return head


def test_the_logits_exist_a_chunk_at_a_time_and_none_are_saved(head):
    seen, saved = [], []

    def entropy(logits, chunk):
        seen.append((chunk.start, chunk.stop, len(logits)))
        return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)

    hidden = torch.randn(20, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        _, entropies = head(hidden, torch.zeros(20, dtype=torch.long), entropy)
    assert seen == [(0, 7, 7), (7, 14, 7), (14, 20, 6)]
    assert not [tensor for tensor in saved if tensor.dim() == 2 and tensor.shape[1] == 50]

    (lm_head,) = head.unregistered_lm_head
    inputs = (hidden, lm_head.weight, lm_head.bias)
    expected = torch.distributions.Categorical(logits=lm_head(hidden)).entropy()
    torch.testing.assert_close(entropies, expected)
    torch.testing.assert_close(
        torch.autograd.grad(entropies.sum(), inputs), torch.autograd.grad(expected.sum(), inputs)
    )


def test_a_rank_without_targets_still_gives_the_head_a_gradient(head):
    _, mapped = head(torch.zeros(0, 8), torch.zeros(0, dtype=torch.long), lambda logits, chunk: logits.logsumexp(-1))
    mapped.sum().backward()
    assert head.unregistered_lm_head[0].weight.grad.equal(torch.zeros(50, 8))


def test_a_function_that_reduces_over_its_chunk_is_refused(head):
    with pytest.raises(UserError, match="a value for each target"):
        head(torch.zeros(3, 8), torch.zeros(3, dtype=torch.long), lambda logits, chunk: logits.mean())
