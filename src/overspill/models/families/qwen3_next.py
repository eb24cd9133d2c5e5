"""Qwen3-Next and Qwen3-Coder-Next: the layers of Qwen3.5, with Gated DeltaNet's projections grouped by key head."""

from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.families import qwen3_5
from overspill.models.mtp import MtpHead, MtpTarget
from overspill.models.weight_index import WeightIndex

_SAFETENSORS_NAMES = {"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"}


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    weights.add_safetensors_names(_SAFETENSORS_NAMES)
    # llama.cpp's converter keeps the order of this family's value heads.
    config = config.with_overrides({"ssm.v_head_reordered": False})
    return qwen3_5.build_decoder(config, weights, norm_topk_prob=bool(config.get("norm_topk_prob", True)))


def build_mtp_head(config: ConfigReader, weights: WeightIndex, target: MtpTarget) -> MtpHead:
    return qwen3_5.build_mtp_head(config, weights, target, norm_topk_prob=bool(config.get("norm_topk_prob", True)))
