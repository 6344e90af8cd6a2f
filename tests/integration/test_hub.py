"""`push_to_hub` against a stand-in for the Hub, and `model_revision` against a cache that holds two revisions."""

import json
import shutil

import pytest
from huggingface_hub import constants
from support.cli import logits, plain, zeroloop
from support.harness import fork, logged
from support.hub import OWNER, running_hub
from support.reference import plain_loop
from support.runs import BATCH, RATE, ROWS, Job, contents, stop_at
from torch.testing import assert_close

from zeroloop.config import Settings, UserError, exit_on_user_error
from zeroloop.model.hub_upload import check_upload_settings, upload_final


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "hub") as hub:
        yield hub


def test_a_failed_upload_loses_nothing_and_the_same_command_uploads_privately(tmp_path, models, hub):
    job = Job(tmp_path / "job", models(), max_steps=2, push_to_hub=True, hub_model_id="team/tuned")
    job.run(hub.connect, stop_at(1))
    assert not contents(hub.folder)  # a stopped run uploads nothing

    with hub.refusing_commits():
        failed = job.start(hub.connect, ranks=2)
    assert failed.statuses == [2, 0], failed.output
    assert "Traceback" not in failed.output
    assert "Storage limit reached" in failed.output
    assert "hf upload team/tuned out/final . --private" in failed.output
    assert job.read("status.json")["state"] == "finished"
    final = contents(job.out / "final")

    job.run(hub.connect)
    assert logged(job.out, "current_steps") == [1, 2]
    assert contents(hub.files("team/tuned")) == final == contents(job.out / "final")
    assert hub.is_private("team/tuned")


def test_a_public_repository_gets_the_model_only_if_that_is_asked_for(tmp_path, models, hub):
    name = f"{OWNER}/tuned"  # the token's owner, and the name of output_dir
    hub.create(name, private=False)

    def upload(**values):
        def work(rank):
            hub.connect(rank)
            with exit_on_user_error():
                upload_final(Settings().with_values(output_dir="runs/tuned", **values), models())

        return fork(work)

    refused = upload()
    assert refused.statuses == [2]
    assert "exists and is public" in refused.output
    assert not contents(hub.files(name))
    upload(hub_private_repo=False).succeeded()
    assert contents(hub.files(name)) == contents(models())


@pytest.mark.parametrize(
    ("values", "phrase"), [({"hub_model_id": "my model"}, "cannot name"), ({"save_nothing": True}, "save_nothing")]
)
def test_an_upload_that_cannot_work_is_refused_before_training(values, phrase):
    with pytest.raises(UserError, match=phrase):
        check_upload_settings(Settings().with_values(push_to_hub=True, output_dir="out", **values))


def test_model_revision_is_trained_recorded_and_exported(tmp_path, models):
    repository = tmp_path / "cache" / "models--team--base"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, model in [("main", "a" * 40, models("qwen2")), ("v1", "b" * 40, models())]:
        shutil.copytree(model, repository / "snapshots" / commit)
        (repository / "refs" / revision).write_text(commit)

    def go_offline(rank=0):
        constants.HF_HUB_OFFLINE = True

    job = Job(tmp_path, "team/base", model_revision="v1", cache_dir=tmp_path / "cache", max_steps=1)
    job.run(go_offline)
    losses, _, reference = plain_loop(models(), ROWS, 1, BATCH, RATE, lora={})
    assert logged(job.out) == pytest.approx(losses, abs=2e-5)
    assert json.loads((job.out / "final" / "adapter_config.json").read_text())["revision"] == "v1"
    zeroloop(tmp_path, "export", "out/checkpoint-1", "merged", "--merge", before=go_offline).succeeded()
    assert_close(logits(plain(tmp_path / "merged")), logits(reference), atol=1e-3, rtol=0)

    assert "the model's config or weights" in job.refused(go_offline, model_revision="main")
