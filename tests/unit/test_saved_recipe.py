"""A run's recipe.yaml and run.json give back the settings that the user wrote."""

import pytest

from zeroloop.config import Settings, read_settings
from zeroloop.run import folder
from zeroloop.run.identity import values_of
from zeroloop.tools.launch.relocation import relocate_recipe

RECIPE = """
model_name_or_path: m
dataset: {project}/rows.jsonl
default_system: Odpowiadaj krótko i uprzejmie, bez żadnych wstępów.
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {{min_lr: 1e-6}}
chat_template_kwargs: {{think: false, word: 'false', id: '3e4', level: 2, docs: [{{title: t, text: null}}]}}
"""


@pytest.fixture
def settings(tmp_path):
    """Those of a run in `tmp_path`."""
    (tmp_path / "mine.yaml").write_text(RECIPE.format(project=tmp_path), encoding="utf-8")
    settings = read_settings(Settings, [str(tmp_path / "mine.yaml")])
    folder.write_record(tmp_path, {"given": {name: values_of(settings)[name] for name in settings.given}})
    return settings


def assert_has_the_mappings(path):
    settings = read_settings(Settings, [str(path)])
    assert repr(settings.lr_scheduler_kwargs) == "{'min_lr': 1e-06}"
    expected = {"think": False, "word": "false", "id": "3e4", "level": 2, "docs": [{"title": "t", "text": None}]}
    assert repr(settings.chat_template_kwargs) == repr(expected)


def test_mappings_keep_their_types_and_order_in_either_file(tmp_path, settings):
    path = tmp_path / "recipe.yaml"
    assert_has_the_mappings(path)
    path.unlink()
    folder.restore_recipe(path)
    assert_has_the_mappings(path)
    assert read_settings(Settings, [str(path)]) == settings


def test_mappings_keep_their_types_in_a_project_that_was_moved(tmp_path, settings):
    moved = tmp_path / "moved"
    moved.mkdir()
    (moved / "rows.jsonl").touch()
    (moved / "recipe.yaml").write_text(relocate_recipe(folder.saved_recipe(tmp_path), tmp_path, moved), "utf-8")
    assert read_settings(Settings, [str(moved / "recipe.yaml")]).dataset == (str(moved / "rows.jsonl"),)
    assert_has_the_mappings(moved / "recipe.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1250"])
def test_an_edit_is_kept_however_the_editor_saves_it(tmp_path, settings, encoding):
    path = tmp_path / "recipe.yaml"
    edited = path.read_text(encoding="utf-8") + "save_steps: 7\n"
    path.write_text(edited, encoding=encoding, newline="\r\n")
    folder.restore_recipe(path)
    assert folder.saved_recipe(tmp_path) == edited
    assert not (tmp_path / "replaced-recipe.yaml").exists()


def test_a_saved_recipe_past_a_limit_counts_as_damaged(tmp_path, settings):
    original = folder.saved_recipe(tmp_path)
    (tmp_path / "recipe.yaml").write_text("seed: " + "[" * 5000)
    assert folder.saved_recipe(tmp_path) == original
