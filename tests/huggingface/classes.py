"""Every argument of the six trainers that the adapter's own tables do not name, by what becomes of it."""


def _names(text):
    return set(text.split())


# The adapter reads these by name, and honours or refuses them.
IN_CODE = _names("""
    train_dataset eval_dataset processing_class formatting_func tools compute_metrics preprocess_logits_for_metrics
    compute_loss_func per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps
    generation_batch_size steps_per_generation num_generations_eval seed max_steps num_train_epochs packing
    packing_strategy padding_free dataset_text_field chat_template_path eos_token pad_token
    average_tokens_across_devices loss_type top_entropy_quantile entropy_coef use_adaptive_entropy accelerator_config
    optim optimizers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
    dataloader_multiprocessing_context remove_unused_columns include_for_metrics batch_eval_metrics
    eval_do_concat_batches prediction_loss_only include_num_input_tokens_seen model_init_kwargs trust_remote_code
    parallelism_config
""")
# These bear on the data, and need nothing from the adapter: the trainer's own code acts on them, or every value gives
# the same result, or they only serve an argument that is refused.
LEFT_TO_THE_TRAINER = _names("""
    precompute_ref_batch_size eval_packing length_column_name eval_accumulation_steps eval_use_gather_object
    router_aux_loss_coef max_tool_calling_iterations mask_truncated_completions
""")
# These concern the model, the optimizer, the loss of a sample, generation, logs or checkpoints.
NOT_ON_DATA = _names("""
    activation_checkpointing activation_checkpointing_kwargs activation_offloading adam_beta1 adam_beta2 adam_epsilon
    args beta bf16 bf16_full_eval cache_implementation callbacks cast_lm_head_to_fp32 center_rewards_coefficient
    ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout debug
    deepspeed delta desirable_weight disable_dropout disable_tqdm discopop_tau do_eval do_predict do_train
    ds3_gather_for_generation enable_jit_checkpoint entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target
    epsilon epsilon_high eval_delay eval_on_start eval_steps eval_strategy f_alpha_divergence_coef f_divergence_type
    fp16 fp16_full_eval fsdp fsdp_config full_determinism generation_kwargs gradient_checkpointing
    gradient_checkpointing_kwargs greater_is_better hub_always_push hub_model_id hub_private_repo hub_revision
    hub_strategy hub_token importance_sampling_level label_smoothing label_smoothing_factor ld_alpha learning_rate
    liger_kernel_config load_best_model_at_end local_rank log_completions log_completions_hub_repo log_level
    log_level_replica log_multimodal log_on_each_node log_unique_prompts logging_first_step logging_nan_inf_filter
    logging_steps logging_strategy loss_weights lr_scheduler_kwargs lr_scheduler_type max_grad_norm
    metric_for_best_model min_p model model_init multi_objective_aggregation neftune_noise_alpha
    num_completions_to_print off_policy_mask_threshold optim_args optim_target_modules optimizer_cls_and_kwargs
    output_dir peft_config project push_to_hub quantization_config ref_model ref_model_mixup_alpha ref_model_sync_steps
    repetition_penalty report_to restore_callback_states_from_checkpoint resume_from_checkpoint reward_funcs
    reward_processing_classes reward_weights run_name sapo_temperature_neg sapo_temperature_pos save_on_each_node
    save_only_model save_steps save_strategy save_total_limit scale_rewards self skip_memory_metrics sync_ref_model
    temperature tf32 top_k top_p torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps
    trackio_bucket_id trackio_space_id trackio_static_space_id transformers_continuous_batching_config
    undesirable_weight use_bias_correction_kl use_cache use_cpu use_liger_kernel use_transformers_continuous_batching
    use_transformers_paged use_vllm use_weighting vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos
    vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_group_port vllm_importance_sampling_cap
    vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_correction
    vllm_importance_sampling_mode vllm_max_model_length vllm_mode vllm_model_impl vllm_server_base_url vllm_server_host
    vllm_server_port vllm_server_timeout vllm_structured_outputs_regex vllm_tensor_parallel_size warmup_steps
    weight_decay
""")
