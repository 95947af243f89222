"""Keys of config.json that no model file reads, and that are known to change no logit.

Any other key that is not read stops the start. A family adds its own in `Family.inert`.
"""

from ferrule.weights.unapplied import Inert, any_value

# The loader, the front end or `Config.dtype` applies these.
READ_ELSEWHERE = any_value("""
    architectures dtype torch_dtype text_config quantization_config compression_config eos_token_id
""")
# What transformers notes about a model, and how it would run it or return its results.
TRANSFORMERS = any_value("""
    model_type transformers_version transformers_weights auto_map custom_pipelines _name_or_path
    name_or_path _commit_hash _from_model_config _attn_implementation* attn_implementation
    _experts_implementation* _flash_attn_2_enabled use_cache cache_implementation return_dict
    output_attentions output_hidden_states output_router_logits torchscript use_bfloat16
    tf_legacy_loss chunk_size_feed_forward is_decoder tie_encoder_decoder tokenizer_class
    processor_class finetuning_task problem_type id2label label2id num_labels _num_labels prefix
    task_specific_params base_model_tp_plan base_model_pp_plan keys_to_ignore_at_inference
    ignore_keys_at_rope_validation num_logits_to_keep *_token_id *_token_ids *_token_index
""")
TRAINING = any_value("""
    initializer_range dropout *_dropout *_dropout_prob *_pdrop dropout_rate pretraining_tp ep_size
    gradient_checkpointing router_aux_loss_coef router_jitter_noise aux_loss_alpha seq_aux loss_type
""")
# Old files have these beside the network's keys. They concern sampling, and change no logit.
GENERATION = any_value("""
    max_length min_length max_new_tokens do_sample early_stopping num_beams num_beam_groups
    diversity_penalty temperature top_k top_p typical_p repetition_penalty length_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids num_return_sequences
    output_scores return_dict_in_generate remove_invalid_values exponential_decay_length_penalty
    suppress_tokens begin_suppress_tokens
""")
# What tools for fine-tuning and conversion leave behind, and publishers' notes.
TOOLS = any_value("""
    unsloth_* axolotl_* mergekit_* transformers.js_config is_llama_config model_name
    _comment use_flash_attn use_flash_attention use_flash_attention_2 flash_attn
    max_sequence_length max_seq_len seq_length model_max_length pad_vocab_size_multiple
    tokenizer_padding_side tokenizer_model_max_length chat_template bos_token eos_token pad_token
    unk_token vocab_file library_name license
""")
# Features of other networks, at the values that turn them off.
NEUTRAL: Inert = {
    **dict.fromkeys(
        [
            *("is_encoder_decoder", "add_cross_attention", "use_bidirectional_attention"),
            *("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "index_topk"),
            *("attention_chunk_size", "rope_interleaved", "rope_traditional", "use_mrope"),
            *("mlp_bias", "bias", "qkv_bias", "use_qk_norm", "use_sliding_window"),
            *("shared_expert_intermediate_size", "shared_intermediate_size"),
        ],
        (False,),
    ),
    **dict.fromkeys(["pruned_heads", "per_layer_config", "dual_chunk_attention_config"], ({},)),
    "is_causal": (True,),
    "position_embedding_type": ("rope",),
}
COMMON: Inert = {**READ_ELSEWHERE, **TRANSFORMERS, **TRAINING, **GENERATION, **TOOLS, **NEUTRAL}

ROPE: Inert = {
    **any_value("original_max_position_embeddings finetuned"),
    # M-RoPE gives each frequency one of three positions, and for text the three are equal.
    **any_value("mrope_section mrope_interleaved"),
    "factor": (1,),
    "extrapolation_factor": (1,),
    "llama_4_scaling_beta": (0,),
}

# A mixture reads these, and a config keeps them when it has no such layer, or no other.
EXPERTS = any_value("""
    intermediate_size moe_intermediate_size num_experts num_local_experts num_experts_per_tok
    norm_topk_prob
""")
