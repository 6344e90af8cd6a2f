"""DeepSpeed's Muon against one that is written out by hand, and the optimizers that ZeRO's flat shards would break."""

import math

import pytest
import torch
from deepspeed.runtime.zero.muon import original_muon
from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from support.harness import byte_tokenizer, final_weights, logged, write_ds_config
from support.reference import encode, mean_loss, rows_of_step
from support.runs import BATCH, ROWS, Job, assert_identical, patch, stop_at
from transformers import AutoModelForCausalLM
from transformers.optimization import Adafactor

import model_setup
from zeroloop.config import UserError
from zeroloop.config.muon_section import split_muon_params
from zeroloop.model.optimizers import check_elementwise, for_flat_shards

STEPS, ADAM_LR, MUON_LR, MOMENTUM, DECAY = 4, 1e-3, 5e-3, 0.8, 0.1
MUON = {"type": "Muon", "params": {"lr": ADAM_LR, "muon_lr": MUON_LR, "momentum": MOMENTUM, "weight_decay": DECAY}}


def orthogonalized(matrix):
    """Newton-Schulz applies a polynomial to each singular value, five times. Here that is done to an SVD."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / (values.norm() + 1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return ((left * values) @ right).float() * math.sqrt(max(1, matrix.shape[0] / matrix.shape[1]))


def plain_muon(folder, lora=False):
    """The losses, the gradient norms and the trained weights."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    if lora:
        torch.manual_seed(42)
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    momenta = {weight: torch.zeros_like(weight) for name, weight in trained.items() if "_proj." in name}
    others = [weight for weight in trained.values() if weight not in momenta]
    adamw = torch.optim.AdamW([{"params": others}], lr=ADAM_LR, weight_decay=DECAY)
    losses, norms = [], []
    for step in range(1, STEPS + 1):
        loss = mean_loss(
            model, [encode(byte_tokenizer(), ROWS[row]) for row in rows_of_step(step, len(ROWS), BATCH, 42)]
        )
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), 1.0).item())
        adamw.step()
        for weight, momentum in momenta.items():
            momentum.mul_(MOMENTUM).add_(weight.grad)
            weight.data -= MUON_LR * (DECAY * weight.data + orthogonalized(weight.grad + MOMENTUM * momentum))
        model.zero_grad()
    return losses, norms, get_peft_model_state_dict(model) if lora else dict(model.state_dict())


@pytest.fixture
def job(tmp_path, models, monkeypatch):
    # DeepSpeed iterates in fp16 on the CPUs that support it, which is too coarse to compare with an SVD.
    monkeypatch.setattr(original_muon, "ns_compute_dtype", lambda ns_method: torch.float32)
    settings = {"learning_rate": ADAM_LR, "lr_scheduler_type": "constant", "max_steps": STEPS}
    return Job(tmp_path, models(num_hidden_layers=1), finetuning_type="full", micro_batch_tokens=150, **settings)


def layout(job, stage, ranks, offload=False):
    config = write_ds_config(job.folder, stage, offload, optimizer=MUON)
    return {"deepspeed": config.replace(job.folder / "muon.json"), "ranks": ranks}


def assert_is_plain_muon(job, lora=False):
    losses, norms, weights = plain_muon(job.model, lora)
    assert logged(job.out) == pytest.approx(losses, abs=1e-4)
    assert logged(job.out, "grad_norm") == pytest.approx(norms, rel=1e-3)
    torch.testing.assert_close(final_weights(job.out), weights, atol=2e-5, rtol=0)


def test_muon_is_one_run_through_every_stage(job):
    assert "fused layers" in job.run(stop_at(1), **layout(job, 1, 2)).split("without")[0]
    assert "fused layers" in job.run(stop_at(2), **layout(job, 3, 2)).split("without")[0]
    assert "What differs: deepspeed" in job.refused(weight_decay=DECAY)
    job.run(**layout(job, 2, 1, offload=True), reference_mode=True)
    assert_is_plain_muon(job)


@pytest.mark.slow
def test_muon_resumes_exactly(job):
    job.settings |= layout(job, 3, 2)
    job.run(output_dir="unbroken")
    job.run(stop_at(2))
    job.run()
    assert_identical(job.out, job.folder / "unbroken")


def test_a_muon_that_is_built_by_hand_trains_the_adapters_of_fused_blocks(job, models):
    def build_optimizer(_, model, settings):
        adapters = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in adapters:
            weight.use_muon = True  # as DeepSpeed asks
        options = {"lr_scale": MUON_LR / ADAM_LR, "momentum": MOMENTUM, "weight_decay": DECAY}
        return MuonWithAuxAdam([{"params": adapters, "use_muon": True} | options])

    job.model = models("olmo3", num_hidden_layers=1)
    hook = patch(model_setup, "build_optimizer", build_optimizer)
    assert "fused blocks (" in job.run(hook, model_name_or_path=job.model, finetuning_type="lora", ranks=2)
    assert_is_plain_muon(job, lora=True)


@pytest.mark.slow
def test_muon_in_bf16_follows_fp32(job):
    job.run(**layout(job, 1, 2), precision="bf16")
    losses, _, weights = plain_muon(job.model)
    assert logged(job.out) == pytest.approx(losses, abs=0.02)
    name = "model.layers.0.mlp.up_proj.weight"
    start = AutoModelForCausalLM.from_pretrained(job.model).get_parameter(name).detach()
    change = final_weights(job.out)[name].float() - start.bfloat16().float()
    assert (change - (weights[name] - start)).norm() < 0.2 * change.norm()


class MuonOrElseAdam(torch.optim.Optimizer):
    """As many are written: what is not a matrix gets another rule."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def direction(self, weight):
        return orthogonalized(weight.grad) if weight.dim() == 2 else weight.grad.sign()

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data -= group["lr"] * self.direction(weight)


class Lars(MuonOrElseAdam):
    def direction(self, weight):
        return weight.grad * weight.data.norm() / weight.grad.norm()


class NoisySign(MuonOrElseAdam):
    def direction(self, weight):
        return weight.grad.sign() + 0.1 * torch.randn_like(weight)


class NeedsClosure(MuonOrElseAdam):
    def step(self, closure):
        closure()


def one_matrix():
    return [torch.nn.Parameter(torch.ones(4, 4))]


@pytest.mark.parametrize("kind", [MuonOrElseAdam, Lars, torch.optim.Muon, torch.optim.Adafactor, Adafactor])
def test_an_optimizer_that_needs_matrices_is_refused(kind):
    with pytest.raises(UserError, match=f"{kind.__name__} needs whole matrices.*flat shards.*Muon"):
        for_flat_shards(kind(one_matrix()))


@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.RMSprop, torch.optim.Adamax, NoisySign, NeedsClosure])
def test_any_other_is_accepted_untouched(kind, capsys):
    weights = one_matrix()
    optimizer = kind(weights)
    assert for_flat_shards(optimizer) is optimizer
    assert not optimizer.state and weights[0].eq(1).all()
    assert ("could not be tried" in "".join(capsys.readouterr())) == (kind is NeedsClosure)


def test_the_refusal_comes_before_the_first_step(job):
    hook = patch(model_setup, "build_optimizer", lambda _, model, settings: MuonOrElseAdam(model.parameters()))
    assert "would silently make another update" in job.refused(hook)


def test_a_muon_that_cannot_be_honoured_is_refused():
    with pytest.raises(UserError, match="Muon needs matrices"):
        for_flat_shards(MuonWithAuxAdam([{"params": [torch.nn.Parameter(torch.ones(4))], "use_muon": True}]))
    with pytest.raises(UserError, match="only with AdamW"):
        for_flat_shards(MuonWithAuxAdam([{"params": one_matrix(), "use_muon": False}], torch.optim.Adamax))
    with pytest.raises(UserError, match="would train as SGD"):
        check_elementwise(MuonWithAuxAdam([{"params": one_matrix(), "use_muon": True}]))


@pytest.mark.parametrize(
    "params", [{"momentum": 1}, {"muon_lr": "fast"}, {"adam_lr": -1}, {"ns_method": "svd"}, {"adam_w_mode": False}]
)
def test_a_wrong_value_in_the_config_is_named(params):
    with pytest.raises(UserError, match=f"optimizer.params.{next(iter(params))} in muon.json"):
        split_muon_params(params, "muon.json")
