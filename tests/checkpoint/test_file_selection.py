"""Selection of a model's weight files from a directory or a Hub listing."""

import os

import pytest

from overspill.checkpoint.file_selection import select_weight_files
from overspill.errors import CheckpointError
from tests.checkpoint.samples import assert_has_sample_arrays, get_load_error, load_checkpoint, write_gguf

SIDECAR_FILES = [
    "mmproj-F16.gguf",
    "m.mmproj-Q8_0.gguf",
    "imatrix.gguf",
    "Qwen3-imatrix.gguf",
    "._m-Q8_0.gguf",
    "mtp-m-Q8_0.gguf",
    "MTP/m-Q8_0-MTP.gguf",
    "eagle3-m-Q8_0.gguf",
    "Q8_0/dflash-m.gguf",
]
FILES_BY_TAG = {
    "q4_k": "m-Q4_K.gguf",
    "Q4_K_M": "m-Q4_K_M.gguf",
    "ud-q4_k_m": "m-UD-Q4_K_M.gguf",
    "Q4_K_XL": "m-UD-Q4_K_XL.gguf",
    "UD-Q4_K_XL": "m-UD-Q4_K_XL.gguf",
    "IQ4_XS": "m.i1-IQ4_XS.gguf",
    "Q1_0": "m-Q1_0.gguf",
    "TQ1_0": "m-UD-TQ1_0.gguf",
    "Q5_K_M": "m-Q5_K_M-imatrix.gguf",
    "Q6_K": "m-MTP-Q6_K.gguf",
    "Q8_0": "m.Q8_0.gguf",
    "F16": "m_f16.gguf",
    "BF16": "BF16/m.gguf",
    "IQ1_S": "UD-IQ1_S/m-UD-IQ1_S-00001-of-00002.gguf",
    "m-UD-IQ1_S-00002-of-00002.gguf": "UD-IQ1_S/m-UD-IQ1_S-00001-of-00002.gguf",
    "m.Q8_0.gguf": "m.Q8_0.gguf",
}


def select_first_file(names, tag=""):
    """Select from a listing in which every file has 3 KiB."""
    return select_weight_files("repo", dict.fromkeys(names, 3072), tag, get_local_path=None).file_names[0]


@pytest.mark.parametrize("tag", FILES_BY_TAG)
def test_tag_selects_its_file_among_similar_names(tag):
    assert select_first_file([*FILES_BY_TAG.values(), *SIDECAR_FILES, "config.json"], tag) == FILES_BY_TAG[tag]


def test_sidecar_file_is_selected_only_by_its_full_name():
    assert select_first_file([*SIDECAR_FILES, "m.gguf"]) == "m.gguf"
    assert select_first_file([*SIDECAR_FILES, "m.gguf"], "mtp-m-Q8_0.gguf") == "mtp-m-Q8_0.gguf"


@pytest.mark.parametrize(
    ("tag", "expected_reason"), [("", "2 GGUF models are"), ("Q4_0", "2 GGUF models match"), ("Q4", "no ")]
)
def test_ambiguous_selection_lists_the_models_with_their_total_sizes(tag, expected_reason):
    with pytest.raises(CheckpointError, match=f"repo: {expected_reason}") as exception_info:
        select_first_file(["a-Q4_0.gguf", "b-UD-Q4_0-00001-of-00002.gguf", "b-UD-Q4_0-00002-of-00002.gguf"], tag)
    assert str(exception_info.value).endswith("from a-Q4_0.gguf (3 KiB), b-UD-Q4_0-00001-of-00002.gguf (6 KiB)")


def test_gguf_without_a_suffix_is_recognized_by_its_magic_number(tmp_path):
    blob_directory = tmp_path / "models/blobs"
    blob_path = write_gguf(blob_directory / "sha256-aa")
    for ignored_name in ("sha256-bb-partial", "m.gguf.part", "imatrix_unsloth.gguf_file"):
        write_gguf(blob_directory / ignored_name)
    (blob_directory / "sha256-cc").write_text("{{ .Prompt }}")
    if hasattr(os, "mkfifo"):
        os.mkfifo(blob_directory / "pipe")
    for model in (blob_path, blob_directory, tmp_path):
        assert load_checkpoint(model).path == blob_path

    second_blob_path = write_gguf(blob_directory / "sha256-dd")
    assert get_load_error(blob_directory).endswith("from sha256-aa (2 KiB), sha256-dd (2 KiB)")
    assert load_checkpoint(f"{blob_directory}:sha256-dd").path == second_blob_path


def test_blob_and_its_symbolic_link_count_as_one_model(tmp_path):
    link_path = tmp_path / "m.gguf"
    link_path.symlink_to(write_gguf(tmp_path / "blobs/aa"))
    assert load_checkpoint(tmp_path).path == link_path


def test_lm_studio_directory_opens_at_any_level(tmp_path):
    path = write_gguf(tmp_path / "models/publisher/name/m-Q4_0.gguf/m.gguf", split_max_tensors=2)
    for directory in path.parents[:5]:
        assert_has_sample_arrays(load_checkpoint(directory))
    other_path = write_gguf(tmp_path / "models/publisher/other/o-Q4_0.gguf")
    assert "2 GGUF models match" in get_load_error(f"{tmp_path}:Q4_0")
    assert load_checkpoint(f"{tmp_path}:other").path == other_path
