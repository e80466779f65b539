import signal
import subprocess
import sys
from functools import partial

import pytest

from vllm_ascend_mtp import cli
from vllm_ascend_mtp.tools.demo import checkpoint, training
from vllm_ascend_mtp.tools.demo.model import DemoModel


@pytest.fixture
def _no_training(monkeypatch):
    monkeypatch.setattr(training, "train", DemoModel)


@pytest.mark.usefixtures("_no_training")
@pytest.mark.parametrize("path", ["empty", "new/nested"])
def test_a_new_or_empty_directory_gets_a_whole_checkpoint(tmp_path, path):
    (tmp_path / "empty").mkdir()
    directory = tmp_path / path
    assert cli.main(["demo-model", str(directory)]) == 0
    names = {file.name for file in directory.iterdir()}
    assert names >= {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert list(directory.parent.iterdir()) == [directory]


@pytest.mark.parametrize("path", [".", "notes.txt"])
def test_nothing_is_overwritten(tmp_path, capsys, path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    assert cli.main(["demo-model", str(tmp_path / path)]) == 1
    assert "not an empty directory" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [notes]
    assert notes.read_text() == "mine"


def test_the_working_directory_is_not_replaced(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["demo-model", "."]) == 1
    assert "Choose a path inside it" in capsys.readouterr().err


@pytest.mark.usefixtures("_no_training")
def test_a_failed_write_leaves_nothing(tmp_path, capsys, monkeypatch):
    def fill_the_disk(_, directory):
        (directory / "config.json").write_text("{")
        raise OSError("No space left on device")

    monkeypatch.setattr(checkpoint, "write_checkpoint", fill_the_disk)
    assert cli.main(["demo-model", str(tmp_path / "demo")]) == 1
    assert "No space left" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_terminated_run_leaves_nothing(tmp_path):
    command = [sys.executable, "-m", "vllm_ascend_mtp.cli", "demo-model", tmp_path / "demo"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Training"))
        process.terminate()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_training_is_seeded():
    first, second = (training.train(steps=2).checkpoint_tensors() for _ in range(2))
    assert all(tensor.equal(second[name]) for name, tensor in first.items())
    assert first["model.layers.1.mlp.gate.e_score_correction_bias"].any()


@pytest.mark.slow
def test_quick_training_gives_a_base_for_other_families(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "train_quickly", partial(training.train_quickly, steps=2))
    monkeypatch.delattr(training, "train")
    quick, derived = str(tmp_path / "quick"), str(tmp_path / "derived")
    assert cli.main(["demo-model", quick, "--quick"]) == 0
    assert cli.main(["demo-model", derived, "--base", quick, "--family", "deepseek-v3-wide"]) == 0


@pytest.mark.parametrize("flags", [("--base", "demo"), ("--family", "qwen3.5")])
def test_quick_is_refused_where_it_would_do_nothing(tmp_path, capsys, flags):
    assert cli.main(["demo-model", str(tmp_path / "new"), "--quick", *flags]) == 1
    assert "--quick shortens the training" in capsys.readouterr().err
