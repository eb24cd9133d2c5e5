"""File modes, signals, full drives and second runs of `pack` and `export`."""

import errno
import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys

import pytest

import overspill
from overspill import platform
from overspill.errors import InputError, StorageError
from overspill.packed_store.manifest import LOCK_FILE, VERSIONS_FILE

KILLED_EXPORT_SCRIPT = """
import os, sys, overspill
store, output_directory, key_file, signal_number, staging = sys.argv[1:]
if staging == "named":
    vars(os).pop("O_TMPFILE", None)
def send_signal(*_):
    os.kill(os.getpid(), int(signal_number))
overspill.export(store, output_directory, key_file=key_file, progress=send_signal)
"""


@pytest.fixture(autouse=True)
def permissive_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_data_modes(directory):
    """Return the permission bits of the non-empty files, which leaves out lock files."""
    return {stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir() if path.stat().st_size}


def raise_no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_packed_and_exported_files_are_private(encrypted_store, key_file, tmp_path):
    overspill.export(encrypted_store, tmp_path / "output", key_file=key_file)
    assert get_data_modes(encrypted_store) == get_data_modes(tmp_path / "output") == {0o600}


@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_update_preserves_the_mode_of_the_version_table(encrypted_store, key_file, mode):
    (encrypted_store / VERSIONS_FILE).chmod(mode)
    with overspill.LLM(encrypted_store, key_file=key_file) as llm, llm.update_expert(0, 0):
        pass
    assert stat.S_IMODE((encrypted_store / VERSIONS_FILE).stat().st_mode) == mode


@pytest.mark.skipif(sys.platform != "linux", reason="O_TMPFILE")
@pytest.mark.parametrize(
    ("signal_name", "staging", "expected_modes"),
    [("SIGTERM", "unnamed", set()), ("SIGKILL", "unnamed", set()), ("SIGKILL", "named", {0o600})],
)
def test_killed_export_exposes_no_weights_and_can_run_again(
    moe_directory, encrypted_store, key_file, tmp_path, signal_name, staging, expected_modes
):
    output_directory = tmp_path / "output"
    signal_number = signal.Signals[signal_name].value
    command = [
        sys.executable,
        "-c",
        KILLED_EXPORT_SCRIPT,
        encrypted_store,
        output_directory,
        key_file,
        str(signal_number),
        staging,
    ]
    assert subprocess.run(command, check=False).returncode == -signal_number
    assert get_data_modes(output_directory) == expected_modes

    (output_directory / "notes").write_text("user data")
    with pytest.raises(InputError, match="not empty"):
        overspill.export(encrypted_store, output_directory, key_file=key_file)
    (output_directory / "notes").unlink()

    overspill.export(encrypted_store, output_directory, key_file=key_file)
    exported = {path.name: path.read_bytes() for path in output_directory.iterdir()}
    assert "model.safetensors" in exported
    assert exported == {name: (moe_directory / name).read_bytes() for name in exported}


@pytest.mark.parametrize("successful_sync_count", [0, 1, 2])
def test_export_to_a_full_drive_leaves_nothing(encrypted_store, key_file, tmp_path, monkeypatch, successful_sync_count):
    call_indices = itertools.count()

    def sync_until_full(descriptor):
        if next(call_indices) >= successful_sync_count:
            raise_no_space()

    monkeypatch.setattr(platform, "sync_file", sync_until_full)
    with pytest.raises(StorageError, match="No space left"):
        overspill.export(encrypted_store, tmp_path / "output", key_file=key_file)
    assert not list((tmp_path / "output").iterdir())


def test_concurrent_export_to_one_directory_is_refused(moe_directory, encrypted_store, key_file, tmp_path):
    def export_again(*_):
        with pytest.raises(InputError, match="another export"):
            overspill.export(encrypted_store, tmp_path / "output", key_file=key_file)

    overspill.export(encrypted_store, tmp_path / "output", key_file=key_file, progress=export_again)
    expected_data = (moe_directory / "model.safetensors").read_bytes()
    assert (tmp_path / "output" / "model.safetensors").read_bytes() == expected_data


def test_pack_to_a_full_drive_frees_its_space(moe_directory, tmp_path):
    with pytest.raises(StorageError, match="No space left"):
        overspill.pack(moe_directory, tmp_path, progress=raise_no_space)
    assert {path.name for path in tmp_path.iterdir()} == {LOCK_FILE}


def test_second_pack_drops_the_chat_template_of_a_killed_pack(moe_directory, tmp_path):
    model_directory = shutil.copytree(
        moe_directory, tmp_path / "model", ignore=shutil.ignore_patterns("chat_template.*")
    )
    store = tmp_path / "store"
    store.mkdir()
    (store / LOCK_FILE).touch()
    (store / "chat_template.jinja").write_text("another model's template")
    overspill.pack(model_directory, store)
    assert not (store / "chat_template.jinja").exists()


@pytest.mark.parametrize("replacement", ["store", "checkpoint"])
def test_persist_rejects_unencrypted_weights_that_replace_an_encrypted_store(
    moe_directory, encrypted_store, key_file, replacement
):
    shutil.rmtree(encrypted_store)
    write_replacement = overspill.pack if replacement == "store" else shutil.copytree
    write_replacement(moe_directory, encrypted_store)
    with pytest.raises(InputError, match="is not encrypted"):
        overspill.LLM(encrypted_store, key_file=key_file, persist=True)
    overspill.LLM(moe_directory, key_file=key_file, persist=True).close()
