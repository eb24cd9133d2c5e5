"""Tiny random models with a multi-token prediction (MTP) head, and a reference for that head.

transformers has no MTP heads. `ReferenceHead` composes one from a one-layer transformers model of the same family.
"""

import functools
import json
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from tests.support import tiny
from tests.support.gguf_editor import copy_gguf
from tests.support.model_variants import VARIANTS, build_variant, rewrite_checkpoint

_HEAD_SEED = 7
_LAYER_COUNT = tiny.BASE_CONFIG["num_hidden_layers"]


class HeadLayout(NamedTuple):
    """How a family's head differs from its other layers, and its tensor names in published safetensors."""

    config: dict  # Overrides that make the variant's first layer like the head's.
    layer_prefix: str  # `{}` stands for the model's layer count.
    names: dict[str, str]  # The head's other tensors. A key is a name in `ReferenceHead.get_tensors`, or its prefix.
    stream_count: int = 1


_QWEN_NAMES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "norm": "mtp.norm",
}
_QWEN_LAYOUT = HeadLayout({"layer_types": ["full_attention"]}, "mtp.layers.0.", _QWEN_NAMES)
_QWEN4_LAYOUT = HeadLayout(
    {"layer_types": ["full_attention"], "ple_layer_ids": []},
    "mtp.layers.0.",
    {
        "enorm": "mtp.pre_fc_norm_embedding",
        "hnorm": "mtp.pre_fc_norm_hidden",
        "e_proj": "mtp.fc_embedding",
        "h_proj": "mtp.fc_hidden",
        "hyper_connection_mixer": "mtp.hyper_connection_mixer",
    },
    stream_count=4,
)


def _make_deepseek_v3_layout(config, prefix="model.layers.{}."):
    names = {name: prefix + name for name in ("enorm", "hnorm", "eh_proj")} | {"norm": prefix + "shared_head.norm"}
    return HeadLayout(config | {"first_k_dense_replace": 0}, prefix, names)


HEAD_LAYOUTS = {  # By the name of the variant.
    "qwen3_5": _QWEN_LAYOUT,
    "qwen3_5_moe": _QWEN_LAYOUT,
    "qwen3_next": _QWEN_LAYOUT,
    "qwen4": _QWEN4_LAYOUT,
    "qwen4_moe": _QWEN4_LAYOUT,
    "deepseek_v3": _make_deepseek_v3_layout({}),
    "deepseek_v32": _make_deepseek_v3_layout({}),
    "glm4_moe_lite": _make_deepseek_v3_layout({"mlp_layer_types": ["sparse"]}),
    "glm_moe_dsa": _make_deepseek_v3_layout({"indexer_types": ["full"]}),
    "glm5_next": _make_deepseek_v3_layout(
        {"layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"]}, "model.language_model.layers.{}."
    ),
    "deepseek_v4": HeadLayout(
        {"compress_ratios": [0], "num_hash_layers": 0},
        "mtp.0.",
        {name: f"mtp.0.{name}" for name in ("enorm", "hnorm", "e_proj", "h_proj", "norm", "hc_head")},
        stream_count=4,
    ),
}


class ReferenceHead:
    """The head of the variant `name`. `model` is the transformers model that it drafts for."""

    def __init__(self, name):
        self.model = build_variant(name)
        self._layout = HEAD_LAYOUTS[name]
        self._one_layer_model = build_variant(name, **self._layout.config, num_hidden_layers=1, seed=_HEAD_SEED)
        self._one_layer_model.lm_head = self.model.lm_head
        self._layer = self._one_layer_model.get_decoder().layers[0]
        if name == "glm5_next":
            self._layer.attn_hc = _SingleStreamConnection()
            self._layer.ffn_hc = _SingleStreamConnection()

        hidden_size = tiny.BASE_CONFIG["hidden_size"]
        hidden_norm_size = hidden_size * (self._layout.stream_count if name.startswith("qwen4") else 1)
        self._norm_offset = int(name.startswith(tiny.ZERO_CENTERED_FAMILIES))
        self._enorm_weight = torch.randn(hidden_size) * 0.3 + 1 - self._norm_offset
        self._hnorm_weight = torch.randn(hidden_norm_size) * 0.3 + 1 - self._norm_offset
        self.eh_proj = torch.randn(hidden_size, 2 * hidden_size) * (2 * hidden_size) ** -0.5

    def compute_model_states(self, token_ids):
        """Return the model's hidden states that the head reads, as [token, hidden_state_width]."""
        return self._run_model(self.model, token_ids)[1]

    def compute_outputs(self, token_ids, hidden_states):
        """Return the head's log-probabilities and hidden states for a whole sequence, with one row for each token."""
        with torch.no_grad():
            embeddings = self._normalize(self.model.get_input_embeddings()(torch.tensor(token_ids)), self._enorm_weight)
            streams = self._normalize(torch.as_tensor(hidden_states), self._hnorm_weight)
            streams = streams.view(len(token_ids), self._layout.stream_count, -1)
            streams = torch.cat((embeddings[:, None].expand_as(streams), streams), -1) @ self.eh_proj.T

        def replace_input(_, arguments):
            return streams.expand(-1, arguments[0].numel() // embeddings.numel(), -1).reshape_as(arguments[0])

        with self._layer.register_forward_pre_hook(replace_input):
            return self._run_model(self._one_layer_model, token_ids)

    def get_tensors(self):
        """Return the head's tensors under their published names."""
        with tempfile.TemporaryDirectory() as directory:
            self._one_layer_model.save_pretrained(directory)
            saved_tensors = load_file(Path(directory, "model.safetensors"))
        tensors = {re.sub(r"^(model\.|language_model\.)*", "", name): value for name, value in saved_tensors.items()}
        e_proj, h_proj = self.eh_proj.chunk(2, -1)
        inputs = {"enorm": self._enorm_weight, "hnorm": self._hnorm_weight, "eh_proj": self.eh_proj}
        inputs |= {"e_proj": e_proj.contiguous(), "h_proj": h_proj.contiguous()}
        tensors |= {f"{name}.weight": value for name, value in inputs.items()}
        layer_count = self.model.config.get_text_config().num_hidden_layers
        prefixes = {"layers.0.": self._layout.layer_prefix} | self._layout.names
        return {
            published_prefix.format(layer_count) + name.removeprefix(prefix): value
            for prefix, published_prefix in prefixes.items()
            for name, value in tensors.items()
            if name.startswith(prefix)
        }

    def _normalize(self, values, weight):
        epsilon = self.model.config.get_text_config().rms_norm_eps
        groups = values.unflatten(-1, (-1, len(weight)))
        return torch.rms_norm(groups, weight.shape, weight + self._norm_offset, epsilon).flatten(-2)

    def _run_model(self, model, token_ids):
        """The hidden states are the last layer's output if the head has several streams, or else the final norm's."""
        decoder = model.get_decoder()
        module = decoder.layers[-1] if self._layout.stream_count > 1 else decoder.norm
        outputs = []
        with module.register_forward_hook(lambda _, __, output: outputs.append(output)):
            logprobs = tiny.compute_reference_logprobs(model, token_ids)
        return logprobs.numpy(), outputs[0].reshape(len(token_ids), -1).numpy()


class _SingleStreamConnection(torch.nn.Module):
    """A hyper-connection that keeps equal streams equal, so that each is an ordinary residual stream."""

    def forward(self, streams):
        stream_count = streams.shape[-2]
        return torch.ones(streams.shape[:-1]), torch.eye(stream_count), streams[..., 0, :]


get_reference_head = functools.cache(ReferenceHead)


def save_safetensors_with_head(name, directory):
    """Save the variant `name` of `HEAD_LAYOUTS` with its head. Its other weights are those of `build_variant(name)`."""
    head = get_reference_head(name)
    layer_count_key = "mtp_num_hidden_layers" if name.startswith("qwen") else "num_nextn_predict_layers"

    def add_layer_count(config):
        config.get("text_config", config)[layer_count_key] = 1
        return config

    tiny.save_safetensors(head.model, directory)
    return rewrite_checkpoint(directory, lambda tensors: tensors | head.get_tensors(), add_layer_count)


def save_gguf_with_head(name, directory, convert_to_gguf, *, is_head_only=False):
    """Convert that checkpoint with the `convert_to_gguf` fixture, and return the path of the GGUF, `directory`.gguf.

    With `is_head_only`, it has only the head, the embedding and the LM head. The converter writes DeepSeek-V4's head
    only in that form, and never DeepSeek-V3's.
    """
    variant = VARIANTS[name]
    save_safetensors_with_head(name, directory)
    if variant.prepare_for_converter:
        variant.prepare_for_converter(directory)
    if name == "deepseek_v4":
        config_path = directory / "config.json"
        config = json.loads(config_path.read_text())
        config_path.write_text(json.dumps(config | {"compress_ratios": [*config["compress_ratios"], 0]}))
    flags = [flag for flag in variant.converter_flags if flag != "--no-mtp"]
    path = convert_to_gguf(directory, *flags, *(["--mtp"] if is_head_only else []))
    if name == "deepseek_v4" and is_head_only:  # The converter quantises this matrix.
        tensors = {f"blk.{_LAYER_COUNT}.nextn.eh_proj.weight": (get_reference_head(name).eh_proj.numpy(), "F32")}
        path = copy_gguf(path, path.with_stem(f"{path.stem}-head"), tensors=tensors)
    return variant.edit_converted(path) if variant.edit_converted else path
