"""`use_dora` and `use_rslora`, against a plain loop with PEFT."""

import pytest
from peft import AutoPeftModelForCausalLM
from support.cli import logits, plain, zeroloop
from support.harness import logged
from support.reference import plain_loop
from support.runs import BATCH, ROWS, Job, assert_identical, stop_at
from torch.testing import assert_close

slow = pytest.mark.slow

STEPS = 3
RATE = 1e-3


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ({"use_rslora": True}, {}),
        pytest.param({"use_dora": True}, {}, marks=slow),
        pytest.param({"use_dora": True, "use_rslora": True}, {"stage": 3, "ranks": 2}, marks=slow),
    ],
)
def test_it_trains_resumes_and_merges_as_peft_does(tmp_path, models, variant, layout):
    losses, _, reference = plain_loop(models(), ROWS, STEPS, BATCH, RATE, lora=variant)
    expected = logits(reference.eval())

    job = Job(tmp_path, models(), max_steps=STEPS, learning_rate=RATE, **variant, **layout)
    job.run()
    assert logged(job.out) == pytest.approx(losses, abs=2e-5)
    assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(job.out / "final")), expected, atol=1e-3, rtol=0)
    zeroloop(tmp_path, "export", f"out/checkpoint-{STEPS}", "merged", "--merge").succeeded()
    assert_close(logits(plain(tmp_path / "merged")), expected, atol=1e-3, rtol=0)
    if layout:
        job.run(stop_at(1), output_dir="resumed")
        job.run(output_dir="resumed")
        assert_identical(tmp_path / "resumed", job.out)


def test_dora_on_routed_experts_is_refused(tmp_path, models):
    assert "Set lora_experts to false" in Job(tmp_path, models("mixtral")).refused(use_dora=True)
