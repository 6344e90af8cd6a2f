"""Checkpointed layers' inputs on the host. On a CPU the copies are real, and the streams do nothing."""

import weakref

import pytest
import torch
from support.equivalence import compare
from support.families import FAMILIES
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from zeroloop.memory import search
from zeroloop.model.activation_offload import OffloadStack
from zeroloop.model.recomputation import enable_gradient_checkpointing

slow = pytest.mark.slow


def offload_inputs(_):
    """Also checks that something is pushed, and that the host never holds the inputs of two micro-batches."""
    candidate_plans = search.candidate_plans
    search.candidate_plans = lambda *given: (plan for plan in candidate_plans(*given) if plan.offload_inputs)
    stacks = weakref.WeakSet()
    push = OffloadStack.push

    def push_to_the_only_stack(stack, x):
        stacks.add(stack)
        assert len(stacks) == 1
        print("pushed an input")
        return push(stack, x)

    OffloadStack.push = push_to_the_only_stack


@pytest.mark.parametrize(
    ("family", "tuning", "stage", "ranks"),
    [
        ({"kind": "qwen2"}, "lora", 1, 1),
        (FAMILIES["qwen3.5"], "lora", 1, 1),
        pytest.param({"kind": "qwen2"}, "full", 3, 2, marks=slow),
        pytest.param(FAMILIES["gemma4-e2b"], "lora", 3, 2, marks=slow),
        pytest.param(FAMILIES["gpt-oss"], "full", 2, 2, marks=slow),
        pytest.param(FAMILIES["gemma3n"], "full", 1, 1, marks=slow),
    ],
    ids=["fused", "qwen3.5", "fused on zero3", "gemma4-e2b", "gpt-oss", "gemma3n"],
)
def test_training_equals_the_plain_loop(tmp_path, models, family, tuning, stage, ranks):
    output = compare(tmp_path, models(**family), tuning, ranks, stage, before=offload_inputs, micro_batch_tokens=1)
    assert "inputs on the host" in output
    assert "pushed an input" in output


def checkpointed(folder, offload):
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    layers = model.config.num_hidden_layers
    enable_gradient_checkpointing(model, has_vision=False, layers=layers, recomputed=layers, offload_inputs=offload)
    return model


def loss_of(model, length):
    input_ids = torch.arange(length)[None]
    return model(input_ids, labels=input_ids, use_cache=False).loss


@pytest.mark.parametrize(("offload", "expected"), [(False, [True] * 4), (True, [False, False, False, True])])
def test_only_the_last_layers_input_stays_on_the_device(models, offload, expected):
    model = checkpointed(models(num_hidden_layers=4), offload)
    inputs = []
    for layer in model.model.layers:
        layer.input_layernorm.register_forward_pre_hook(
            lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage()))
        )
    loss = loss_of(model, 10)
    assert [not storage.expired() for storage in inputs] == expected
    loss.backward()


def test_two_forward_passes_and_two_backward_passes_give_the_same_gradients(models):
    """An edited loop may do either, as for a preference loss."""
    gradients = []
    for offload in (False, True):
        model = checkpointed(models(num_hidden_layers=4), offload)
        loss = loss_of(model, 10) * loss_of(model, 17)
        loss.backward(retain_graph=True)
        loss.backward()
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


class ModelWithItsOwnCheckpointing(PreTrainedModel):
    """As many repositories' own code does, it calls the reentrant kind whatever it is asked for."""

    supports_gradient_checkpointing = True
    gradient_checkpointing = False

    def __init__(self):
        super().__init__(PreTrainedConfig())
        self.embed_tokens = torch.nn.Embedding(5, 3).requires_grad_(False)
        self.layer = torch.nn.Linear(3, 1, bias=False)

    def forward(self, input_ids):
        return checkpoint(self.layer, self.embed_tokens(input_ids), use_reentrant=True)


def test_a_model_with_its_own_checkpointing_gets_gradients_behind_frozen_embeddings():
    model = ModelWithItsOwnCheckpointing()
    enable_gradient_checkpointing(model, has_vision=False, layers=1, recomputed=1, offload_inputs=True)
    model(torch.tensor([2])).sum().backward()
    assert torch.equal(model.layer.weight.grad[0], model.embed_tokens.weight[2])
