"""Maps the names of settings and tensors between config.json, safetensors and GGUF.

Layers use config.json's names for settings and GGUF's names for tensors. In a list of names, the first one that the
checkpoint has is used. `{}` in a tensor name stands for the expert id.
"""

import re

# config.json name -> GGUF keys, without the architecture prefix. A family adds its own with
# `ConfigReader.add_gguf_keys`.
GGUF_CONFIG_KEYS = {
    "attention_multiplier": ["attention.scale"],
    "beta_fast": ["rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"],
    "beta_slow": ["rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"],
    "clip_qkv": ["attention.clamp_kqv"],
    "embedding_multiplier": ["embedding_scale"],
    "factor": ["rope.scaling.factor", "rope.scale_linear"],
    "final_logit_softcapping": ["final_logit_softcapping"],
    "head_dim": ["attention.key_length"],
    "hidden_act": ["hidden_activation"],
    "hidden_size": ["embedding_length"],
    "hidden_size_per_layer_input": ["embedding_length_per_layer_input"],
    "intermediate_size": ["feed_forward_length"],
    "is_causal": ["attention.causal"],
    "kv_lora_rank": ["attention.kv_lora_rank"],
    "linear_conv_kernel_dim": ["ssm.conv_kernel"],
    "linear_key_head_dim": ["ssm.state_size"],
    "linear_num_key_heads": ["ssm.group_count"],
    "linear_num_value_heads": ["ssm.time_step_rank"],
    "llama_4_scaling_beta": ["attention.temperature_scale", "rope.scaling_beta"],
    "logits_scaling": ["logit_scale"],
    "max_position_embeddings": ["context_length"],
    "moe_intermediate_size": ["expert_feed_forward_length"],
    "mscale": ["rope.scaling.mscale"],
    "mscale_all_dim": ["rope.scaling.mscale_all_dim"],
    "n_group": ["expert_group_count"],
    "norm_topk_prob": ["expert_weights_norm"],
    "num_attention_heads": ["attention.head_count"],
    "num_experts_per_tok": ["expert_used_count"],
    "num_hidden_layers": ["block_count"],
    "num_key_value_heads": ["attention.head_count_kv"],
    "num_kv_shared_layers": ["attention.shared_kv_layers"],
    "num_local_experts": ["expert_count"],
    "num_nextn_predict_layers": ["nextn_predict_layers"],
    "original_max_position_embeddings": ["rope.scaling.original_context_length"],
    "qk_rope_head_dim": ["rope.dimension_count"],
    "residual_multiplier": ["residual_scale"],
    "rms_norm_eps": ["attention.layer_norm_rms_epsilon"],
    "rope_theta": ["rope.freq_base"],
    "rope_type": ["rope.scaling.type"],
    "rotary_dim": ["rope.dimension_count"],
    "routed_scaling_factor": ["expert_weights_scale"],
    "sliding_window": ["attention.sliding_window"],
    "topk_group": ["expert_group_used_count"],
    "truncate": ["rope.scaling.yarn_truncate"],
}

# GGUF settings that change a model's output, each with the values that have no effect. If a family never reads one of
# these settings, any other value is rejected. A setting in GGUF_CONFIG_KEYS appears under its config.json name.
GGUF_NEUTRAL_VALUES: dict[str, tuple[float, ...]] = {
    "attention.log_scale_alpha": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.qk_clip": (0,),
    "attention.rope_pattern": (True,),
    "attention.value_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "clip_qkv": (0,),
    "embedding_multiplier": (0, 1),
    "expert_gating_func": (0, 1),  # Unset, or softmax.
    "final_logit_sigmoid_capping": (0,),
    "logits_scaling": (0, 1),
    "n_group": (0, 1),
    "norm_topk_prob": (True,),
    "num_kv_shared_layers": (0,),
    "num_loops": (1,),
    "realtime_delay_tokens": (0,),
    "residual_multiplier": (0, 1),
    "rope.scaling.alpha": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "routed_scaling_factor": (0, 1),
    "router_logit_softcapping": (0,),
    "sliding_window": (0,),
    "swiglu_clamp": (0,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
    "swin_norm": (False,),
    "use_parallel_residual": (False,),
}

# Marks weights whose inputs need a Hadamard transform, which is not implemented.
GGUF_HADAMARD_KEY = "prism.hadamard.version"

# config.json name -> the names that some families use instead.
CONFIG_JSON_ALIASES = {
    "hidden_act": ["hidden_activation"],
    "num_experts_per_tok": ["top_k_experts"],
    # transformers 5.11 and 5.12 add `num_experts` = 256 to GLM-5's config.json, whatever `n_routed_experts` is.
    "num_local_experts": ["n_routed_experts", "num_experts"],
}

# GGUF name -> its names in Ollama's files and in early Mixtral files.
GGUF_TENSOR_ALIASES = {
    "attn_output": ["attn_output", "attn_out"],
    "ffn_gate_exp": ["ffn_gate.{}"],
    "ffn_up_exp": ["ffn_up.{}"],
    "ffn_down_exp": ["ffn_down.{}"],
}

# GGUF name -> safetensors names. A family adds or replaces entries with `WeightIndex.add_safetensors_names`.
SAFETENSORS_TENSOR_NAMES = {
    "token_embd": ["embed_tokens"],
    "output_norm": ["norm"],
    "output": ["lm_head"],
    "attn_norm": ["input_layernorm"],
    "attn_q": ["self_attn.q_proj"],
    "attn_k": ["self_attn.k_proj"],
    "attn_v": ["self_attn.v_proj"],
    "attn_q_norm": ["self_attn.q_norm"],
    "attn_k_norm": ["self_attn.k_norm"],
    "attn_sinks": ["self_attn.sinks"],
    "attn_output": ["self_attn.o_proj"],
    "ffn_norm": ["post_attention_layernorm"],
    "ffn_gate": ["mlp.gate_proj"],
    "ffn_up": ["mlp.up_proj"],
    "ffn_down": ["mlp.down_proj"],
    "ffn_gate_inp": ["mlp.gate", "mlp.router", "block_sparse_moe.gate"],
    "ffn_gate_up_exps": ["mlp.experts.gate_up_proj"],
    "ffn_down_exps": ["mlp.experts.down_proj"],
    "ffn_gate_exp": ["mlp.experts.{}.gate_proj", "block_sparse_moe.experts.{}.w1"],
    "ffn_up_exp": ["mlp.experts.{}.up_proj", "block_sparse_moe.experts.{}.w3"],
    "ffn_down_exp": ["mlp.experts.{}.down_proj", "block_sparse_moe.experts.{}.w2"],
    "ffn_gate_shexp": ["mlp.shared_expert.gate_proj", "mlp.shared_experts.gate_proj"],
    "ffn_up_shexp": ["mlp.shared_expert.up_proj", "mlp.shared_experts.up_proj"],
    "ffn_down_shexp": ["mlp.shared_expert.down_proj", "mlp.shared_experts.down_proj"],
    "ffn_gate_inp_shexp": ["mlp.shared_expert_gate"],
    # An MTP head's tensors outside its decoder layer: DeepSeek-V3's name, and then Qwen's or DeepSeek-V4's.
    "nextn.embed_tokens": ["embed_tokens", "emb.tok_emb"],
    "nextn.enorm": ["enorm", "pre_fc_norm_embedding"],
    "nextn.hnorm": ["hnorm", "pre_fc_norm_hidden"],
    "nextn.eh_proj": ["eh_proj", "fc"],
    "nextn.e_proj": ["e_proj", "fc_embedding"],
    "nextn.h_proj": ["h_proj", "fc_hidden"],
    "nextn.shared_head_norm": ["shared_head.norm", "norm"],
    "nextn.shared_head_head": ["shared_head.head", "head"],
}

MODEL_PREFIX_PATTERN = re.compile(r"^((model|language_model|llm)\.)*")
LAYER_PREFIX_PATTERN = re.compile(r"(?:blk|layers)\.(\d{1,9})\.")
MTP_TENSOR_PATTERN = re.compile(r"^mtp\.|\.eh_proj\.")  # Every MTP head has such a tensor.
# The tensors that the decoder does not need: vision and audio encoders, and draft layers.
IGNORED_TENSOR_PATTERN = re.compile(
    r"^(v|a|mm|mtp|dspark|vision|visual|aligner|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\."
    r"|^image_"
)
ROPE_FREQUENCIES_SUFFIX = "rotary_emb.inv_freq"  # These are computed from the config instead.
