"""A file that vLLM would refuse without a cause, drop or misread is named at once."""

import json
import re
import shutil

import pytest

from tests.harness.command import config_of
from vllm_ascend_mtp import cli
from vllm_ascend_mtp.tools.preflight.configuration import stage_model

GENERATION = "generation_config.json"


def saved_as(encoding):
    return lambda text: text.encode(encoding)


def holding(content):
    return lambda _: content


FAULTS = [
    ("config.json", saved_as("utf-8-sig"), "BOM"),
    ("config.json", saved_as("utf-16"), "BOM"),
    (GENERATION, saved_as("utf-8-sig"), "BOM"),
    (GENERATION, holding(b'{"eos_token_id": [1, 17],}'), r"not valid JSON \(.*line 1"),
    (GENERATION, holding(b""), "not valid JSON"),
    (GENERATION, holding(b"[1, 17]"), "not hold a JSON object"),
    (GENERATION, holding(b'{"eos_token_id": [1, "17"]}'), "Use a token's number"),
    (GENERATION, holding(b'{"temperature": "0,6"}'), "is '0,6'. Use a number"),
    (GENERATION, holding(b'{"top_p": NaN}'), "is nan. Use a number"),
    ("tokenizer_config.json", saved_as("utf-8-sig"), "BOM"),
    ("tokenizer.json", holding(b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
    ("chat_template.jinja", saved_as("utf-8-sig"), "BOM"),
    ("chat_template.jinja", holding("café".encode("cp1252")), "not UTF-8"),
]


@pytest.fixture
def model(demo_model, tmp_path):
    return shutil.copytree(demo_model, tmp_path / "model")


@pytest.mark.parametrize(("name", "rewrite", "cause"), FAULTS)
def test_serving_and_preflight_name_the_file_and_its_fault(model, capfd, name, rewrite, cause):
    file = model / name
    file.write_bytes(rewrite(file.read_text()))
    message = f"{re.escape(str(file))} .*{cause}"
    with pytest.raises(ValueError, match=message):
        config_of(model)
    assert cli.main(["preflight", str(model), "--chip", "a3"]) == 1
    assert re.search(message, capfd.readouterr().err)


def test_a_link_to_a_file_that_was_never_fetched_is_named(model):
    (model / GENERATION).unlink()
    (model / GENERATION).symlink_to("missing")
    with pytest.raises(ValueError, match=f"{GENERATION} cannot be read"):
        config_of(model)


@pytest.mark.parametrize(
    ("flag", "name"), [("--generation-config", GENERATION), ("--tokenizer", "tokenizer.json")]
)
def test_another_folder_is_checked_too(demo_model, model, flag, name):
    (model / name).write_text("{}", encoding="utf-8-sig")
    with pytest.raises(ValueError, match=f"{model / name} .*BOM"):
        config_of(demo_model, flag, model)


def test_windows_line_ends_keep_the_end_tokens(model):
    (model / GENERATION).write_text(json.dumps({"eos_token_id": [1, 17]}, indent=2), newline="\r\n")
    assert config_of(model).model_config.try_get_generation_config()["eos_token_id"] == [1, 17]


def test_preflight_reads_a_lone_config_with_a_bom_and_says_that_serving_would_not(model, tmp_path):
    (lone := tmp_path / "sizes.json").write_text((model / "config.json").read_text(), "utf-8-sig")
    (staged := tmp_path / "staged").mkdir()
    (note,) = stage_model(lone, staged)
    assert f"would refuse this file: {lone} starts with a byte order mark" in note
