"""The load options that each kind of worker receives."""

from overspill.config.load import LoadOptions
from overspill.distributed.placement import ClusterConfig, _build_role_kwargs


def get_worker_options(draft_model):
    """Return the options of a decode worker and of a prefill worker."""
    config = ClusterConfig(
        model="model.gguf",
        load_kwargs={"speculative": "draft", "draft_model": draft_model},
        prefill_worker_count=1,
        decode_worker_count=1,
        is_local_ray=True,
        progress_timeout_s=1,
    )
    return [LoadOptions.from_dict(_build_role_kwargs(config, index, use_gpus=False)) for index in range(2)]


def test_only_decode_workers_load_the_draft_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "draft.gguf").touch()
    decode_options, prefill_options = get_worker_options("draft.gguf")
    assert (decode_options.speculative, decode_options.draft_model) == ("draft", str(tmp_path / "draft.gguf"))
    assert (prefill_options.speculative, prefill_options.draft_model) == ("off", None)
    assert get_worker_options("owner/name:Q8_0")[0].draft_model == "owner/name:Q8_0"
