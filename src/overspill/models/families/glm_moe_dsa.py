"""GLM-5 to GLM-5.3: DeepSeek-V3.2's architecture. From GLM-5.2, most layers use an earlier layer's selection."""

from overspill.models.config_reader import ConfigReader
from overspill.models.decoder import Decoder
from overspill.models.families import deepseek_v3, deepseek_v32
from overspill.models.mtp import MtpHead, MtpTarget
from overspill.models.weight_index import WeightIndex

_GLM_5_2_CONTEXT = 1 << 20


def build_decoder(config: ConfigReader, weights: WeightIndex) -> Decoder:
    _set_defaults(config)
    return deepseek_v32.build_decoder(config, weights)


def build_mtp_head(config: ConfigReader, weights: WeightIndex, target: MtpTarget) -> MtpHead:
    _set_defaults(config)
    return deepseek_v32.build_mtp_head(config, weights, target)


def _set_defaults(config: ConfigReader) -> None:
    deepseek_v3.set_glm_defaults(config, routed_scaling_factor=2.5)
    config.set_defaults(indexer_rope_interleave=True)
    if config.is_gguf and config.get_int("max_position_embeddings") >= _GLM_5_2_CONTEXT:
        # Early GLM-5.2 files do not list the indexer types. Like llama.cpp, recognise them by their context length.
        config.set_defaults(index_topk_freq=4, index_skip_topk_offset=3)
