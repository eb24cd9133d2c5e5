"""DeepSeek-V3, DeepSeek-R1 and GLM-4.7-Flash: MLA, a shared expert, and grouped top-k routing with sigmoid scores."""

from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.errors import make_unsupported_variant_error
from overspill.models.layers.decoder_layer import DecoderLayer
from overspill.models.layers.mla import MlaAttention
from overspill.models.layers.mlp import GatedMlp
from overspill.models.layers.moe import SparseMoe, read_biased_router
from overspill.models.mtp import MtpHead, MtpTarget
from overspill.models.weight_index import WeightIndex

_V3_LAYER_COUNT = 61
_V3_EXPERT_COUNT = 256


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    _configure_family(config, weights)
    return Decoder(config, weights, _build_layer)


def build_mtp_head(config: ConfigReader, weights: WeightIndex, target: MtpTarget) -> MtpHead:
    _configure_family(config, weights)
    return MtpHead(config, weights, target, _build_layer)


def set_glm_defaults(config: ConfigReader, routed_scaling_factor: float) -> None:
    """Set the defaults in which a GLM's config.json differs from DeepSeek's. Call it before `configure_model`."""
    if not config.is_gguf:
        config.set_defaults(rms_norm_eps=1e-5, n_group=1, topk_group=None, routed_scaling_factor=routed_scaling_factor)


def configure_model(config: ConfigReader, weights: WeightIndex) -> None:
    """Apply the defaults and tensor names that the families derived from DeepSeek-V3 share."""
    weights.add_safetensors_names({"exp_probs_b": "mlp.gate.e_score_correction"})
    if not config.is_gguf:
        config.set_defaults(n_group=8, topk_group=4, routed_scaling_factor=2.5)
    if log_multiplier := config.get_optional_float("rope.scaling.yarn_log_multiplier"):
        mscale = 10 * log_multiplier  # For this family, llama.cpp's converter stores 0.1 * mscale_all_dim.
        config.set_defaults(mscale=mscale, mscale_all_dim=mscale)
    has_v3_shape = config.layer_count == _V3_LAYER_COUNT and config.get("num_local_experts") == _V3_EXPERT_COUNT
    if config.is_gguf and has_v3_shape:  # Early V3 and R1 files omit the expert groups.
        config.set_defaults(n_group=8, topk_group=4)


def build_feed_forward(config: ConfigReader, weights: WeightIndex) -> GatedMlp | SparseMoe:
    """Build an MoE with DeepSeek-V3's routing if the layer has a router, and otherwise a dense MLP."""
    if not weights.has_tensor("ffn_gate_inp"):
        return GatedMlp(config, weights)
    if not weights.has_tensor("exp_probs_b", "bias"):  # `expert_gating_func` cannot tell, since some files omit it.
        raise make_unsupported_variant_error(config.path, "DeepSeek-V2's routing")
    return SparseMoe(config, weights, read_biased_router(config, weights))


def _configure_family(config: ConfigReader, weights: WeightIndex) -> None:
    if config.get("model_type") == "glm4_moe_lite":
        set_glm_defaults(config, routed_scaling_factor=1.8)
    configure_model(config, weights)


def _build_layer(config: ConfigReader, weights: WeightIndex) -> DecoderLayer:
    return DecoderLayer(config, weights, MlaAttention(config, weights), build_feed_forward(config, weights))
