import shutil

import torch
from safetensors.torch import load_file, save_file
from support.cli import plain

from zeroloop.model.model_files import copy_unloaded_weights


def test_the_base_models_copy_of_a_tied_head_is_not_taken_for_an_unloaded_weight(tmp_path, models):
    model = plain(models("qwen2"))
    model._keys_to_ignore_on_load_unexpected = ["lm_head", "mtp"]
    saved = shutil.copytree(models("qwen2"), tmp_path / "saved")
    save_file({"lm_head.weight": torch.ones(1), "mtp.weight": torch.ones(1)}, tmp_path / "model.safetensors")

    copy_unloaded_weights(model, str(tmp_path), None, saved)
    assert list(load_file(saved / "model-unloaded.safetensors")) == ["mtp.weight"]


def test_a_base_model_that_is_gone_does_not_cost_the_trained_one(tmp_path, models, capsys):
    model = plain(models())
    model._keys_to_ignore_on_load_unexpected = ["mtp"]
    saved = shutil.copytree(models(), tmp_path / "saved")

    copy_unloaded_weights(model, str(tmp_path / "gone"), None, saved)
    assert "cannot be read again" in capsys.readouterr().out
    torch.testing.assert_close(plain(saved).state_dict(), model.state_dict())
