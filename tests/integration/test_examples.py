"""Each patch in examples/edits, applied as a user would, against plain PyTorch or TRL."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from support import reference
from support.cli import plain, zeroloop
from support.dataset import write_jsonl
from support.harness import ROOT, conversations, final_weights, flags, fork, logged, write_ds_config
from support.runs import Job, assert_identical, the_error
from support.runs import patch as patch_in_ranks
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.neftune import activate_neftune
from trl import DPOConfig, DPOTrainer

import model_setup
from data import rows_of_step
from zeroloop.tools import project

EDITS = ROOT / "examples" / "edits"
MODULES = ("train", "model_setup", "data", "checkpoint")
# An epoch's last step has one row, and there are three held out, so that one of two ranks runs filler in both.
ROWS, HELD_OUT, BATCH, STEPS, RATE = 9, 3, 4, 4, 1e-3
CLOSE = {"rel": 1e-4, "abs": 1e-5}


@pytest.fixture
def tiny(models):
    """One layer, since ZeRO-3 on CPU ranks spends its time waiting at each module."""
    return models(num_hidden_layers=1)


def forget_the_original():
    for name in MODULES:
        del sys.modules[name]


class Edited:
    """A folder from `zeroloop init`, with one patch applied."""

    def __init__(self, folder, name, model, rows, **settings):
        project.init([str(folder)])
        self.folder, self.model = folder, model
        subprocess.run(["git", "apply", f"examples/edits/{name}.patch"], cwd=folder, check=True)
        self.settings = settings | {
            "model_name_or_path": model,
            "dataset": write_jsonl(folder / "rows.jsonl", rows[:ROWS]),
            "eval_dataset": write_jsonl(folder / "held_out.jsonl", rows[ROWS:]),
            "global_batch_size": BATCH,
            "max_steps": STEPS,
            "learning_rate": RATE,
            "logging_steps": 1,
            "save_steps": 2,
            "micro_batch_tokens": 150,
        }

    def start(self, output_dir, ranks=1, stage=1, **changes):
        settings = self.settings | {"deepspeed": write_ds_config(self.folder, stage), "output_dir": output_dir}

        def work(rank):
            os.chdir(self.folder)
            forget_the_original()
            project.train(flags(**settings | changes))

        return fork(work, ranks)

    def runs(self):
        """The folders of a run on the fused layers, and of one on two ranks under ZeRO-3, which resumes exactly."""
        assert re.search(r"^fast .*fused layers", self.start("fused").succeeded().output, re.M)
        self.start("sharded", 2, 3).succeeded()
        later = shutil.ignore_patterns("final", f"checkpoint-{STEPS}")  # what a crash in the last step would leave
        shutil.copytree(self.folder / "sharded", self.folder / "resumed", ignore=later)
        assert "Resuming from" in self.start("resumed", 2, 3).succeeded().output
        assert_identical(self.folder / "resumed", self.folder / "sharded")
        return self.folder / "fused", self.folder / "resumed"


def assert_same_adapter(out, expected):
    torch.testing.assert_close(final_weights(out), expected, atol=3e-5, rtol=1e-3)


@pytest.mark.parametrize("patch", sorted(EDITS.glob("*.patch")), ids=lambda path: path.stem)
def test_both_tools_apply_a_patch_alike(tmp_path, patch):
    """Inside someone's repository, where `git apply` would silently skip a patch that has git's own headers."""
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for command in (["git", "apply"], ["patch", "-p1", "--fuzz=0", "-i"]):
        project.init([str(tmp_path / command[0])])
        subprocess.run([*command, patch.relative_to(ROOT)], cwd=tmp_path / command[0], check=True)
    by_git, by_patch, original = (
        [(folder / f"{name}.py").read_text() for name in MODULES]
        for folder in (tmp_path / "git", tmp_path / "patch", ROOT)
    )
    assert by_git == by_patch != original


def test_the_weighted_loss_is_that_of_a_plain_loop(tmp_path, tiny, monkeypatch):
    chats = conversations(ROWS + HELD_OUT)
    for number, answer in enumerate(message for chat in chats for message in chat[1::2]):
        answer["weight"] = (1, 0.25, 3)[number % 3]
    tokenizer, weights = AutoTokenizer.from_pretrained(tiny), {}
    for chat in chats:  # a token is a byte, and each answer ends with one more
        each = [m["weight"] * factor for m in chat[1::2] for factor in [1.0] * len(m["content"]) + [5.0]]
        weights[str(reference.encode(tokenizer, chat)[0].tolist())] = torch.tensor(each)

    def weighted(model, rows):
        losses = [
            F.cross_entropy(model(input_ids=ids).logits[0, :-1], labels[0, 1:], reduction="none")[labels[0, 1:] != -100]
            * weights[str(ids.tolist())]
            for ids, labels in rows
        ]
        return torch.cat(losses).mean()

    monkeypatch.setattr(reference, "mean_loss", weighted)
    losses, _, model = reference.plain_loop(tiny, chats[:ROWS], STEPS, BATCH, RATE, lora={})
    held_out = weighted(model, [reference.encode(tokenizer, chat) for chat in chats[ROWS:]]).item()

    edited = Edited(tmp_path, "weighted_loss", tiny, [{"messages": chat} for chat in chats], stop_weight=5)
    for out in edited.runs():
        assert logged(out) == pytest.approx(losses, **CLOSE)
        assert logged(out, "eval_loss") == pytest.approx([held_out], **CLOSE)
        assert_same_adapter(out, get_peft_model_state_dict(model))

    mixed = write_jsonl(tmp_path / "mixed.jsonl", [{"text": "ab"}, {"question": "q", "answer": "a"}])
    edited.start("none", dataset=mixed, preview_file="seen.jsonl", stop_weight=2).succeeded()
    text, chat = (json.loads(line)["token_weight"] for line in (tmp_path / "seen.jsonl").read_text().splitlines())
    assert (text, chat[-3:]) == ([1, 1, 1], [1, 2, 1])


def test_lora_plus_is_a_plain_loop_with_two_rates(tmp_path, tiny):
    def groups(model):
        return [
            {"params": [p for name, p in model.named_parameters() if part in name], "lr": rate, "weight_decay": 0.1}
            for part, rate in (("lora_A", RATE), ("lora_B", 4 * RATE))
        ]

    chats, tokenizer = conversations(ROWS + HELD_OUT), AutoTokenizer.from_pretrained(tiny)
    losses, _, model = reference.plain_loop(tiny, chats[:ROWS], STEPS, BATCH, RATE, lora={}, groups=groups)
    held_out = reference.mean_loss(model, [reference.encode(tokenizer, chat) for chat in chats[ROWS:]]).item()

    rows = [{"messages": chat} for chat in chats]
    for out in Edited(tmp_path, "lora_plus", tiny, rows, loraplus_lr_ratio=4, weight_decay=0.1).runs():
        assert logged(out) == pytest.approx(losses, **CLOSE)
        assert logged(out, "eval_loss") == pytest.approx([held_out], **CLOSE)
        assert logged(out, "lr")[0] == RATE
        assert_same_adapter(out, get_peft_model_state_dict(model))


def logits_at_targets(model, rows):
    return torch.cat([model(input_ids=ids).logits[0, :-1][labels[0, 1:] != -100] for ids, labels in rows])


def test_distillation_is_that_of_a_plain_loop(tmp_path, tiny, models, monkeypatch):
    # The teacher is wider, caps its logits, and pads the vocabulary further.
    teacher_folder = models("gemma3_text", hidden_size=48, vocab_size=272)
    teacher = AutoModelForCausalLM.from_pretrained(teacher_folder).requires_grad_(False)
    cross_entropy = reference.mean_loss

    def distilled(model, rows):
        student_log_probs = F.log_softmax(logits_at_targets(model, rows) / 2, -1)
        teacher_probs = F.softmax(logits_at_targets(teacher, rows)[:, :264] / 2, -1)
        kl = F.kl_div(student_log_probs, teacher_probs, reduction="batchmean")
        return 0.3 * cross_entropy(model, rows) + 0.7 * 4 * kl

    chats = conversations(ROWS + HELD_OUT)
    monkeypatch.setattr(reference, "mean_loss", distilled)
    losses, norms, model = reference.plain_loop(tiny, chats[:ROWS], STEPS, BATCH, RATE, lora={})

    rows = [{"messages": chat} for chat in chats]
    edited = Edited(tmp_path, "distillation", tiny, rows, teacher=teacher_folder, kl_weight=0.7, kl_temperature=2)
    for name, layout in {"padded": {"reference_mode": True}, "fused": {}}.items():
        edited.start(name, **layout).succeeded()
        out = tmp_path / name
        assert logged(out) == pytest.approx(losses, **CLOSE)
        assert logged(out, "grad_norm") == pytest.approx(norms, **CLOSE)
        assert_same_adapter(out, get_peft_model_state_dict(model))

    assert "No teacher is named" in the_error(edited.start("none", teacher=None))
    stranger = shutil.copytree(tiny, tmp_path / "stranger")
    (stranger / "tokenizer.json").write_text((tiny / "tokenizer.json").read_text().replace("im_start", "start"))
    assert "has other token IDs" in the_error(edited.start("none", teacher=stranger))


def test_z_loss_and_neftune_are_those_of_a_plain_loop(tmp_path, tiny, monkeypatch):
    chats = conversations(ROWS + HELD_OUT)
    edited = Edited(tmp_path, "z_loss_neftune", tiny, [{"messages": chat} for chat in chats], z_loss=0.01)

    # Random noise differs between layouts, as dropout does. A fixed pattern of the same size can be compared.
    def fixed_noise(tensor, low, high, uniform_=torch.Tensor.uniform_, **options):
        if tensor.dim() != 3:  # an adapter's initialization
            return uniform_(tensor, low, high, **options)
        return tensor.copy_(high * torch.arange(tensor.numel()).sin().view_as(tensor))

    def with_z_loss(model, rows):
        with activate_neftune(model, 5.0):
            return cross_entropy(model, rows) + 0.01 * logits_at_targets(model, rows).logsumexp(-1).square().mean()

    cross_entropy = reference.mean_loss
    monkeypatch.setattr(torch.Tensor, "uniform_", fixed_noise)
    monkeypatch.setattr(reference, "mean_loss", with_z_loss)
    losses, _, model = reference.plain_loop(tiny, chats[:ROWS], STEPS, BATCH, RATE, lora={})
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    held_out = cross_entropy(model, [reference.encode(tokenizer, chat) for chat in chats[ROWS:]]).item()

    for name, layout in {"padded": {"reference_mode": True}, "fused": {}}.items():
        edited.start(name, micro_batch_tokens=400, **layout).succeeded()
        assert logged(tmp_path / name) == pytest.approx(losses, **CLOSE)
        assert logged(tmp_path / name, "eval_loss") == pytest.approx([held_out], **CLOSE)
        assert_same_adapter(tmp_path / name, get_peft_model_state_dict(model))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distillation", "z_loss_neftune"])
def test_a_loss_on_the_logits_resumes_exactly(tmp_path, tiny, models, name):
    settings = {"teacher": models()} if name == "distillation" else {}
    rows = [{"messages": chat} for chat in conversations(ROWS + HELD_OUT)]
    fused, sharded = Edited(tmp_path, name, tiny, rows, **settings).runs()
    tolerance = CLOSE if name == "distillation" else {"abs": 0.2}  # NEFTune's noise differs between layouts
    assert logged(sharded) == pytest.approx(logged(fused), **tolerance)


def test_transformers_can_add_neftune_to_the_fused_layers_by_itself(tmp_path, tiny):
    def build_optimizer(original, model, settings):
        activate_neftune(model, 5.0)
        return original(model, settings)

    job = Job(tmp_path, tiny, max_steps=1)
    assert re.search(
        r"^fast .*fused layers", job.run(patch_in_ranks(model_setup, "build_optimizer", build_optimizer)), re.M
    )
    job.run(output_dir="quiet")
    assert 0 < abs(logged(job.out)[0] - logged(tmp_path / "quiet")[0]) < 0.2


PAIRS = [
    {
        "prompt": chat[:-1],
        "chosen": chat[-1:],
        "rejected": [{"role": "assistant", "content": other[0]["content"] + "!"}],
    }
    for chat, other in zip(conversations(ROWS + HELD_OUT), conversations(ROWS + HELD_OUT, seed=1), strict=True)
]


def by_trl(folder, model_folder, beta):
    """DPOTrainer's log and adapter, for the same steps from the same start. In a fork, since it starts threads."""

    class InOurOrder(DPOTrainer):
        def get_train_dataloader(self):
            steps = [rows_of_step(step, ROWS, BATCH, 42).tolist() for step in range(1, STEPS + 1)]
            return torch.utils.data.DataLoader(self.train_dataset, batch_sampler=steps, collate_fn=self.data_collator)

    def work(rank):
        for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK"):
            del os.environ[name]
        model = AutoModelForCausalLM.from_pretrained(model_folder)
        torch.manual_seed(42)
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        usual = {"max_steps": STEPS, "learning_rate": RATE, "lr_scheduler_type": "cosine", "logging_steps": 1}
        quiet = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
        trainer = InOurOrder(
            model,
            args=DPOConfig(str(folder / "trl"), beta=beta, report_to="none", **usual, **quiet),
            train_dataset=Dataset.from_list(PAIRS[:ROWS]),
            eval_dataset=Dataset.from_list(PAIRS[ROWS:]),
            processing_class=AutoTokenizer.from_pretrained(model_folder),
        )
        trainer.train()
        trainer.evaluate()
        (folder / "trl" / "trainer_log.jsonl").write_text("\n".join(map(json.dumps, trainer.state.log_history)))
        save_file(get_peft_model_state_dict(model), folder / "trl" / "adapter")

    fork(work).succeeded()
    return folder / "trl", load_file(folder / "trl" / "adapter")


def test_dpo_is_that_of_trl(tmp_path, tiny):
    trl, adapter = by_trl(tmp_path, tiny, beta=0.3)
    margins = logged(trl, "rewards/margins")
    smooth = [sum(0.1 * 0.9**age * each for age, each in enumerate(margins[step::-1])) for step in range(STEPS)]
    assert len(margins) == STEPS and min(map(abs, margins[1:])) > 0.01  # past step 1, the loss is not just ln 2

    edited = Edited(tmp_path, "dpo", tiny, PAIRS, dpo_beta=0.3)
    edited.start("unfused", 2, 2, fast_paths=False, gradient_checkpointing=True).succeeded()
    for out in (*edited.runs(), tmp_path / "unfused"):
        assert logged(out) == pytest.approx(logged(trl), **CLOSE)
        assert logged(out, "eval_loss") == pytest.approx(logged(trl, "eval_loss"), **CLOSE)
        assert logged(out, "margin") == pytest.approx(margins, abs=1e-4)
        assert logged(out, "smooth_margin") == pytest.approx(smooth, abs=1e-4)
        assert logged(out, "accuracy")[1:] == pytest.approx(logged(trl, "rewards/accuracies")[1:])  # step 1 has ties
        assert_same_adapter(out, adapter)

    arguments = "evaluate", "fused", "--max_new_tokens", 0, "--output", "measured"
    zeroloop(tmp_path, *arguments, before=forget_the_original).succeeded()
    tokenizer, model = AutoTokenizer.from_pretrained(tiny), plain(tiny, tmp_path / "fused" / "final")
    rows = [reference.encode(tokenizer, pair["prompt"] + pair["chosen"]) for pair in PAIRS[ROWS:]]
    for (_, labels), pair in zip(rows, PAIRS[ROWS:], strict=True):
        labels[0, : -len(pair["chosen"][0]["content"]) - 2] = -100  # earlier answers are part of the prompt
    measured = json.loads((tmp_path / "measured" / "metrics.json").read_text())["metrics"]["loss"]
    assert measured == pytest.approx(reference.mean_loss(model, rows).item(), **CLOSE)


def test_dpo_reads_its_recipe_and_trains_only_whole_pairs_against_a_steady_reference(tmp_path, models):
    model = models("gpt2", resid_pdrop=0.5)
    edited = Edited(tmp_path, "dpo", model, PAIRS)
    edited.start("out", max_steps=1).succeeded()
    assert logged(tmp_path / "out", "margin") == pytest.approx([0], abs=1e-5)

    whole = {"prompt": "q", "chosen": "a", "rejected": "b"}
    rows = [whole, whole | {"chosen": " "}, whole | {"rejected": ""}, whole | {"rejected": "a"}]
    report = edited.start("none", dataset=write_jsonl(tmp_path / "odd.jsonl", rows), preview=1).succeeded().output
    assert "2 dropped, since the text or answer is empty" in report and "1 have the same chosen and rejected" in report
    halved = write_jsonl(tmp_path / "half.jsonl", [{"prompt": "q", "chosen": "a"}])
    assert "line 1: the row has no rejected" in the_error(edited.start("none", dataset=halved))
    assert "Set finetuning_type to lora" in the_error(edited.start("none", finetuning_type="full"))

    recipe = "train", "examples/edits/dpo.yaml", "--model_name_or_path", model, "--preview", 1
    assert "48 kept" in zeroloop(tmp_path, *recipe, before=forget_the_original).succeeded().output
