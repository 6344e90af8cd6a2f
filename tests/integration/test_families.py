"""Architectures without fused layers are packed, get the blocks that match them, and equal a plain PyTorch loop."""

import functools
import sys
from types import SimpleNamespace

import pytest
from support.cli import greedy, plain, zeroloop
from support.equivalence import ROWS, STEPS, compare, fast_line
from support.families import FAMILIES
from support.harness import SIZES, byte_tokenizer, logged, run_train, write_rows
from support.reference import encode, mean_loss
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5

from zeroloop.fast import block_modules, delta_net, linear
from zeroloop.model import attention, recurrent

slow = pytest.mark.slow


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-moe", "gemma4-26b-a4b", "gemma4-31b", "gpt-oss", "lfm2"])
def test_full_tuning_on_one_rank(tmp_path, models, family):
    fast = fast_line(compare(tmp_path, models(**FAMILIES[family]), "full"))
    assert "sequence packing" in fast
    assert "linear layers" in fast
    assert "norms" in fast
    assert ("MLPs" in fast) == (family not in ("qwen3-moe", "gpt-oss", "lfm2"))


@pytest.mark.parametrize(
    ("family", "tuning"),
    [
        ("qwen3.5", "lora"),
        pytest.param("gemma4-e2b", "full", marks=slow),
        pytest.param("qwen3.5-moe", "full", marks=slow),
        pytest.param("qwen3-moe", "full", marks=slow),
        pytest.param("gemma4-26b-a4b", "lora", marks=slow),
        pytest.param("gpt-oss", "full", marks=slow),
    ],
)
def test_zero3_with_two_ranks(tmp_path, models, family, tuning):
    recomputed = tuning == "lora"
    output = compare(tmp_path, models(**FAMILIES[family]), tuning, 2, stage=3, gradient_checkpointing=recomputed)
    assert "sequence packing" in fast_line(output)


@pytest.mark.parametrize(("family", "ranks", "stage"), [("qwen3.5-moe", 1, 1), ("gemma4-e2b", 1, 2), ("gpt-oss", 1, 1)])
def test_lora_with_every_layer_recomputed(tmp_path, models, family, ranks, stage):
    output = compare(tmp_path, models(**FAMILIES[family]), "lora", ranks, stage, gradient_checkpointing=True)
    assert "fused blocks" in fast_line(output)


@slow
def test_zero3_gathers_the_weights_that_gemma3n_reads_without_calling_their_module(tmp_path, models):
    reference = {"lora": {"target_modules": ["q_proj"]}}
    settings = {"lora_target": "q_proj", "fast_paths": False}
    compare(tmp_path, models(**FAMILIES["gemma3n"]), "lora", stage=3, reference=reference, **settings)


@slow
def test_zero3_gathers_a_mixture_without_the_fast_paths(tmp_path, models):
    compare(tmp_path, models(**FAMILIES["qwen3-moe"]), "lora", 2, stage=3, fast_paths=False)


def test_recurrent_blocks_are_packed_without_the_fast_paths(tmp_path, models):
    output = compare(tmp_path, models(**FAMILIES["qwen3.5"]), "lora", fast_paths=False)
    assert fast_line(output) == "fast     sequence packing"


def test_a_run_with_fused_blocks_resumes_without_them_and_is_merged(tmp_path, models):
    model = models(**FAMILIES["qwen3.5"])
    compare(tmp_path, model, "lora", save_steps=STEPS - 2, save_total_limit=STEPS)
    losses = logged(tmp_path / "out")

    (tmp_path / "again").mkdir()
    settings = {"resume_from_checkpoint": f"out/checkpoint-{STEPS - 2}", "fast_paths": False, "output_dir": "again"}
    run_train(tmp_path, arguments=["out/recipe.yaml"], **settings).succeeded()
    assert logged(tmp_path / "again")[-2:] == pytest.approx(losses[-2:], abs=1e-5)
    zeroloop(tmp_path, "export", "out/final", "merged", "--merge").succeeded()
    answers = [
        zeroloop(tmp_path, "generate", folder, "--prompt", "red", "--max_new_tokens", "4").succeeded().output
        for folder in ("out/final", "merged")
    ]
    assert answers[0] == answers[1]


def test_generating_on_a_cpu_never_calls_fla(tmp_path, models, monkeypatch):
    """Before 5.27, Transformers wraps both functions so that they call fla-core whenever it is installed."""
    model = models(**FAMILIES["qwen3.5"])
    prompt_ids = byte_tokenizer().encode("<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\n")
    expected = byte_tokenizer().decode(greedy(plain(model), prompt_ids, 4), skip_special_tokens=True)
    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):

        @functools.wraps(getattr(modeling_qwen3_5, name))
        def call_fla(*_, **__):
            raise RuntimeError("0 active drivers")

        monkeypatch.setattr(modeling_qwen3_5, name, call_fla)
    assert expected.strip()
    assert (
        expected in zeroloop(tmp_path, "generate", model, "--prompt", "red", "--max_new_tokens", 4).succeeded().output
    )


# The probe. Each mistake is invisible to a short forward pass with LoRA's B at zero.


def wrong_lora_scale(monkeypatch):
    def output_with_lora(self, x, lora_hidden, lora_b, own=linear.FusedLinear.output_with_lora):
        return own(self, x, 2 * lora_hidden, lora_b)

    monkeypatch.setattr(linear.FusedLinear, "output_with_lora", output_with_lora)


def wrong_gradient(monkeypatch):
    def forward(self, *arguments, own=linear.FusedLinear.forward, **options):
        output, backward_fn = own(self, *arguments, **options)
        return output, lambda grad_output: 2 * backward_fn(grad_output)

    monkeypatch.setattr(linear.FusedLinear, "forward", forward)


def no_window(monkeypatch):
    monkeypatch.setattr(attention.Packing, "effective_window", lambda self, window: None)


def failing_kernel(monkeypatch):
    def forward(*_):
        raise RuntimeError("at 3:4:\nout of shared memory")

    monkeypatch.setattr(block_modules.NormForward, "forward", forward)


@pytest.mark.parametrize(
    ("config", "mistake", "reason"),
    [
        ({"kind": "mistral"}, wrong_lora_scale, "give a different result"),
        ({"kind": "mistral"}, wrong_gradient, "give different gradients"),
        ({"kind": "mistral", "sliding_window": 100}, no_window, "give a different result"),
        (FAMILIES["olmo3"], wrong_lora_scale, "fused blocks (its layers give a different result"),
        (FAMILIES["olmo3"], failing_kernel, "fused blocks (they fail to run here (RuntimeError: out of shared memory)"),
    ],
)
def test_a_wrong_path_is_turned_off_with_its_reason(tmp_path, models, monkeypatch, config, mistake, reason):
    mistake(monkeypatch)
    output = compare(tmp_path, models(**config), "lora")
    assert reason in output
    assert "fused" not in fast_line(output)


def test_delta_net_kernels_that_do_not_compile_say_why(monkeypatch):
    def compile_for(*_):
        raise RuntimeError("at 3:4:\nout of shared memory")

    kernels = SimpleNamespace(compile_for=compile_for)
    monkeypatch.setitem(sys.modules, "zeroloop.fast.kernels.delta_net", kernels)
    sizes = FAMILIES["qwen3.5"] | SIZES | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(sizes.pop("kind"), **sizes))
    recurrent.run_each_sequence_alone(model, sharded=False)
    reason = delta_net.why_no_kernels(recurrent.recurrent_blocks(model))
    assert reason == "fla-core cannot run here: RuntimeError: out of shared memory"


def test_dynamic_rope_gives_each_row_the_frequencies_of_its_own_length(tmp_path, models):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    folder = models(rope_parameters=rope, max_position_embeddings=40)
    settings = {"max_steps": 1, "global_batch_size": len(ROWS), "cutoff_len": 512, "logging_steps": 1}
    dataset = write_rows(tmp_path / "rows.jsonl", ROWS)
    run_train(tmp_path, model_name_or_path=folder, dataset=dataset, output_dir="out", **settings).succeeded()

    def fresh_model(**inputs):
        return AutoModelForCausalLM.from_pretrained(folder)(**inputs)

    fresh_model.device = "cpu"
    expected = mean_loss(fresh_model, [encode(byte_tokenizer(), row) for row in ROWS])
    assert logged(tmp_path / "out") == pytest.approx([expected.item()], abs=1e-5)
