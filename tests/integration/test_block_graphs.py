"""A model's own layers replayed as graphs, with a stand-in for CUDA's. tests/gpu/block_cases.py has the real ones."""

import pytest
import torch
from support import images
from support.equivalence import ROWS, compare, fast_line
from support.families import FAMILIES
from support.harness import logged, run_train, write_rows
from support.recorded_graphs import RecordedGraph, RecordingPool, use_recorded_graphs
from transformers.models.olmo3.modeling_olmo3 import Olmo3DecoderLayer

from zeroloop.fast import graph_trial
from zeroloop.model.attention import current_packing
from zeroloop.model.log_prob_model import LogProbModel


def count_replays(rank):
    def replay(self, own=RecordedGraph.replay):
        print("replayed", flush=True)
        own(self)

    use_recorded_graphs()
    RecordedGraph.replay = replay


@pytest.mark.parametrize(
    ("family", "ranks", "stage", "lora"),
    [
        ("gemma4-e2b", 1, 1, {}),
        ("olmo3", 1, 1, {"use_dora": True}),  # no block takes these adapters, so autograd computes their gradients
        pytest.param("olmo3", 2, 2, {}, marks=pytest.mark.slow),
    ],
)
def test_replays_equal_the_plain_loop(tmp_path, models, family, ranks, stage, lora):
    settings = {"before": count_replays, "reference": {"lora": lora}, "micro_batch_tokens": 300, **lora}
    output = compare(tmp_path, models(**FAMILIES[family]), "lora", ranks, stage, **settings)
    assert "CUDA graphs" in fast_line(output)
    assert output.count("replayed") > 10


@pytest.mark.parametrize(("family", "lora"), [("gemma4-e2b", {}), ("olmo3", {"use_dora": True})])
def test_layers_are_recomputed_inside_the_graphs(tmp_path, models, family, lora):
    settings = {"before": count_replays, "reference": {"lora": lora}, "micro_batch_tokens": 300, **lora}
    output = compare(tmp_path, models(**FAMILIES[family]), "lora", gradient_checkpointing=True, **settings)
    assert "CUDA graphs" in fast_line(output)
    assert output.count("replayed") > 10


@pytest.mark.parametrize("family", ["qwen3_vl", "mistral3"])
def test_an_image_model_replays_on_a_dataset_without_images(tmp_path, tmp_path_factory, family):
    base = images.tiny_model(tmp_path_factory.getbasetemp(), family)
    rows = [row for row in images.mixed_rows(tmp_path) if not row["images"]]
    images.write_jsonl(tmp_path / "rows.jsonl", rows)
    settings = {"finetuning_type": "lora", "max_steps": 3, "learning_rate": 2e-3}
    output = images.run(tmp_path, base, before=count_replays, **settings).succeeded().output
    assert output.count("replayed") > 6

    inputs = [images.own_inputs(base, family, row, tmp_path) for row in rows]
    losses, norms, _ = images.plain_loop(base, inputs, 3, images.BATCH, 2e-3, lora=True, tower=False, projector=False)
    assert logged(tmp_path / "out") == pytest.approx(losses, abs=1e-4)
    assert logged(tmp_path / "out", "grad_norm") == pytest.approx(norms, rel=1e-3)


def draw_on_the_host(hidden, packing):
    torch.rand([])
    return hidden


def use_the_lengths(hidden, packing):
    return torch.cat(hidden.split(packing.lengths, 1), 1)


def read_the_device(hidden, packing):
    """The identity, unless `first_length` is another micro-batch's."""
    first_length = int(packing.cu_seqlens[1])
    return hidden * (1 + packing.cu_seqlens[1] - first_length)


@pytest.mark.parametrize(
    ("extra_step", "reason"),
    [
        (draw_on_the_host, "draw random numbers on the host"),
        (use_the_lengths, "cannot be captured"),
        (read_the_device, "different result in a replay"),
    ],
)
def test_layers_that_need_python_run_without_graphs(tmp_path, models, extra_step, reason):
    def forward(self, hidden, *args, own=Olmo3DecoderLayer.forward, **kwargs):
        packing = current_packing()
        return own(self, extra_step(hidden, packing) if packing else hidden, *args, **kwargs)

    def before(rank):
        use_recorded_graphs()
        Olmo3DecoderLayer.forward = forward

    output = compare(tmp_path, models(**FAMILIES["olmo3"]), "lora", before=before)
    assert "CUDA graphs" not in fast_line(output)
    assert reason in output


@pytest.mark.parametrize(
    ("family", "tuning", "settings", "reason"),
    [
        ("lfm2", "lora", {}, "take each row alone"),
        ("qwen3-moe", "lora", {}, "do not use the kernels"),
        ("olmo3", "full", {}, "this many trained weights"),
    ],
)
def test_the_summary_says_why_there_are_no_graphs(tmp_path, models, family, tuning, settings, reason):
    output = compare(tmp_path, models(**FAMILIES[family]), tuning, before=count_replays, **settings)
    assert reason in output
    assert "CUDA graphs" not in fast_line(output)


def add_a_hook(model):
    model.decoder.layers[0].register_forward_hook(lambda *_: print("python ran", flush=True))


def patch_a_forward(model):
    def forward(*args, own=model.decoder.layers[0].forward, **kwargs):
        print("python ran", flush=True)
        return own(*args, **kwargs)

    model.decoder.layers[0].forward = forward


@pytest.mark.parametrize("change", [add_a_hook, patch_a_forward])
def test_a_change_in_mid_run_ends_the_replays(tmp_path, models, change):
    calls = []

    def forward(self, batch, own=LogProbModel.forward):
        calls.append(batch)
        if len(calls) == 3:
            change(self)
        return own(self, batch)

    def before(rank):
        use_recorded_graphs()
        LogProbModel.forward = forward

    output = compare(tmp_path, models(**FAMILIES["olmo3"]), "lora", before=before, micro_batch_tokens=2048)
    assert "CUDA graphs" in fast_line(output)
    assert output.count("without CUDA graphs from here on") == 1
    assert output.count("python ran") == 3


def train_briefly(folder, model, before, output_dir, **settings):
    settings |= {"model_name_or_path": model, "dataset": write_rows(folder / "rows.jsonl", ROWS), "precision": "fp32"}
    settings |= {"max_steps": 4, "global_batch_size": 4, "logging_steps": 1, "output_dir": output_dir}
    return run_train(folder, 1, before, **settings).succeeded().output


@pytest.mark.parametrize(("changes", "settings"), [({}, {"lora_dropout": 0.1}), ({"attention_dropout": 0.1}, {})])
def test_layers_with_dropout_are_not_recomputed_inside_graphs(tmp_path, models, changes, settings):
    def before(rank):
        use_recorded_graphs()
        graph_trial.why_replay_differs = lambda *_: None  # on a GPU, dropout would not draw on the host

    model = models(**FAMILIES["olmo3"], **changes)
    output = train_briefly(tmp_path, model, before, "out", gradient_checkpointing=True, **settings)
    assert "could not draw the same dropout masks again" in output


def test_a_number_that_the_loop_anneals_takes_effect(tmp_path, models):
    def forward(self, batch, own=LogProbModel.forward):
        self.decoder.layers[0].self_attn.scaling *= 2
        return own(self, batch)

    def anneal(rank):
        use_recorded_graphs()
        LogProbModel.forward = forward

    model = models(**FAMILIES["olmo3"])
    assert "CUDA graphs" in fast_line(train_briefly(tmp_path, model, anneal, "graphs"))
    train_briefly(tmp_path, model, anneal, "plain", fast_paths=False)
    assert logged(tmp_path / "graphs") == pytest.approx(logged(tmp_path / "plain"), abs=1e-5)


def test_evaluating_generating_and_saving_do_not_end_the_replays(tmp_path, models):
    settings = {"val_size": 2, "eval_steps": 1, "save_steps": 1, "show_answers": 1}
    output = train_briefly(tmp_path, models(**FAMILIES["gemma4-e2b"]), count_replays, "out", **settings)
    assert output.count("replayed") == 2 * (1 + 4)  # both passes, in the trial and in each step


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_training_goes_on_when_a_later_capture_fails(tmp_path, models, error):
    captures = []

    def capture(self, launch_kernels, own=RecordingPool.capture):
        captures.append(launch_kernels)
        if len(captures) == 6:  # the trial makes two, and so does each bucket
            raise error("no room")
        return own(self, launch_kernels)

    def before(rank):
        use_recorded_graphs()
        RecordingPool.capture = capture

    output = compare(tmp_path, models(**FAMILIES["olmo3"]), "lora", before=before, micro_batch_tokens=2048)
    assert output.count("without CUDA graphs from here on") == 1
