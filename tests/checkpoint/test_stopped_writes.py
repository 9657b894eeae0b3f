"""A write that is interrupted or fails says so once, and leaves nothing running and nothing behind."""

import shutil
import signal
import sys

import pytest
from orbax.checkpoint import v1 as ocp

import qwen3_jax as qj
from tests.checkpoint import support


def test_ctrl_c_waits_for_the_array_that_orbax_is_writing_and_a_retry_works(tmp_path, tied_model, monkeypatch):
    written = []

    def interrupted_save(*arguments):
        response = ocp.partial.save_async(*arguments)
        signal.raise_signal(signal.SIGINT)
        written.append(response.result())

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ocp.partial, "save", interrupted_save)
        qj.save(tied_model, tmp_path / "saved")
    assert (len(written), list(tmp_path.iterdir())) == (1, [])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert support.same_weights(qj.load_model(qj.save(tied_model, tmp_path / "saved"), "float32"), tied_model)


def test_ctrl_c_during_the_clearing_up_leaves_nothing_behind(tmp_path, tied_model, monkeypatch):
    remove = shutil.rmtree

    def interrupted_remove(folder, **options):
        if folder.exists():
            signal.raise_signal(signal.SIGINT)
        remove(folder, **options)

    folder = support.copy(support.UNTIED, tmp_path / "saved")
    monkeypatch.setattr(shutil, "rmtree", interrupted_remove)
    with pytest.raises(KeyboardInterrupt):
        qj.save(tied_model, folder, to="safetensors", overwrite=True)
    assert list(tmp_path.iterdir()) == [folder]


def test_a_failed_orbax_write_is_one_error_and_no_log(tmp_path, tied_model, caplog, monkeypatch):
    resource = pytest.importorskip("resource")
    printed = []  # TensorStore's threads report here when a write ends that nothing waits for.
    monkeypatch.setattr(sys, "excepthook", lambda *error: printed.append(error))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # The limit would cut it short, and break later imports.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        with pytest.raises(qj.Qwen3Error, match="too large"):
            qj.save(tied_model, tmp_path / "saved")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caplog.messages, printed, list(tmp_path.iterdir())) == ([], [], [])
