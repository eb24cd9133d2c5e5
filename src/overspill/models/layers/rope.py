"""Computes the frequencies of rotary position embeddings (RoPE), with linear, Llama 3, YaRN or proportional scaling."""

import math

from overspill.backends.specs.attention import RopeSpec
from overspill.models.config_reader import NO_LAYER, ConfigReader
from overspill.models.errors import make_invalid_model_error
from overspill.models.weight_index import WeightIndex


def build_rope_spec(config: ConfigReader, weights: WeightIndex, head_size: int, *, is_interleaved: bool) -> RopeSpec:
    """Return the RoPE of one layer. Its frequencies are `inv_freq` in transformers: radians per position, per pair."""
    rope_type = config.require_value("rope_type", "", "default", "none", "linear", "llama3", "yarn", "proportional")
    if not rope_type and config.is_gguf and config.get("factor"):
        rope_type = "linear"  # llama.cpp's default for a file with a scaling factor.
    config.require_value("rope.scaling.attn_factor", 1)
    config.require_value("llama_4_scaling_beta", 0)

    partial_dim = int(head_size * config.get_float("partial_rotary_factor", 1))
    if rope_type == "proportional":
        rotary_dim = head_size
    else:
        rotary_dim = config.get_int("rotary_dim", partial_dim, maximum=head_size)
    if rotary_dim % 2:
        raise make_invalid_model_error(config.path, f"its rotary dimension is {rotary_dim}, but it must be even")

    theta = config.get_float("rope_theta", 10_000)
    frequencies = [theta ** (-dim / rotary_dim) for dim in range(0, rotary_dim, 2)]
    attention_factor = 1.0
    match rope_type:
        case "linear":
            factor = config.get_float("factor")
            frequencies = [frequency / factor for frequency in frequencies]
        case "proportional":  # Frequencies span the whole head, but the pairs beyond `partial_dim` are not rotated.
            factor = config.get_float("factor", 1)
            frequencies = [
                frequency / factor if pair_index < partial_dim // 2 else 0.0
                for pair_index, frequency in enumerate(frequencies)
            ]
        case "llama3":
            frequencies = _apply_llama3_scaling(config, frequencies)
        case "yarn":
            frequencies = _apply_yarn_scaling(config, frequencies, theta)
            attention_factor = _compute_yarn_attention_factor(config)

    # GGUF stores Llama 3 and proportional scaling as one tensor of divisors for all layers. A family sets `rope_freqs`
    # to False for the layers that it does not apply to.
    divisors = None
    if config.get("rope_freqs", True):
        divisors = weights.for_layer(NO_LAYER).find_tensor("rope_freqs", rotary_dim // 2)
    return RopeSpec(tuple(frequencies), is_interleaved, divisors, attention_factor)


def compute_yarn_mscale(config: ConfigReader, mscale: float = 1.0) -> float:
    """Return the factor by which YaRN scales queries and keys, like `yarn_get_mscale` in transformers."""
    return 1 + 0.1 * mscale * math.log(max(config.get_float("factor"), 1))


def _apply_llama3_scaling(config: ConfigReader, frequencies: list[float]) -> list[float]:
    """Divide low frequencies by `factor`, keep high ones, and interpolate by the rotation count in between."""
    low_freq_factor = config.get_float("low_freq_factor")
    high_freq_factor = config.get_float("high_freq_factor")
    original_context = config.get_int("original_max_position_embeddings")
    factor = config.get_float("factor")
    scaled_frequencies = []
    for frequency in frequencies:
        rotation_count = original_context * frequency / (2 * math.pi)
        if rotation_count >= high_freq_factor:
            unscaled_weight = 1.0
        elif rotation_count <= low_freq_factor:
            unscaled_weight = 0.0
        else:
            unscaled_weight = (rotation_count - low_freq_factor) / (high_freq_factor - low_freq_factor)
        scaled_frequencies.append(frequency * (unscaled_weight + (1 - unscaled_weight) / factor))
    return scaled_frequencies


def _apply_yarn_scaling(config: ConfigReader, frequencies: list[float], theta: float) -> list[float]:
    """Divide low frequencies by `factor`, keep high ones, and interpolate by pair index (Peng et al., 2023)."""
    original_context = config.get_int("original_max_position_embeddings", config.get_int("max_position_embeddings"))
    if theta <= 1:
        raise make_invalid_model_error(config.path, f"its RoPE base is {theta}, but YaRN requires more than 1")

    def find_pair_index(rotation_count: float) -> float:
        """Return the fractional index of the pair that rotates `rotation_count` times in the original context."""
        return len(frequencies) * math.log(original_context / (2 * math.pi * rotation_count), theta)

    ramp_start = find_pair_index(config.get_float("beta_fast", 32))
    ramp_end = find_pair_index(config.get_float("beta_slow", 1))
    if config.get("truncate", True):
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, 2 * len(frequencies) - 1)
    ramp_length = ramp_end - ramp_start or 0.001

    factor = config.get_float("factor")
    scaled_frequencies = []
    for pair_index, frequency in enumerate(frequencies):
        scaled_weight = min(max((pair_index - ramp_start) / ramp_length, 0), 1)
        scaled_frequencies.append(frequency * (1 - scaled_weight + scaled_weight / factor))
    return scaled_frequencies


def _compute_yarn_attention_factor(config: ConfigReader) -> float:
    """Return the factor that multiplies RoPE's cosines and sines."""
    config = config.with_overrides({})  # A private view, so that the defaults below stay local.
    if log_multiplier := config.get_optional_float("rope.scaling.yarn_log_multiplier"):
        config.set_defaults(mscale=1, mscale_all_dim=log_multiplier)
    # llama.cpp's converter writes two settings to this key: `attention_factor`, and `attn_factor`, a multiplier of at
    # most 1 that transformers ignores.
    gguf_attention_factor = config.get_optional_float("rope.scaling.yarn_attn_factor")
    if gguf_attention_factor and gguf_attention_factor > 1:
        config.set_defaults(attention_factor=gguf_attention_factor)

    if config.get("mscale") and config.get("mscale_all_dim"):
        numerator = compute_yarn_mscale(config, config.get_float("mscale"))
        denominator = compute_yarn_mscale(config, config.get_float("mscale_all_dim"))
        default_factor = numerator / denominator
    else:
        default_factor = compute_yarn_mscale(config)
    return config.get_float("attention_factor", default_factor)
