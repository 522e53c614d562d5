//! What TRL and verl call our settings, for the error that such a name gets.

/// Ours, and the ends of theirs.
const NAMES: [(&str, &str); 54] = [
    ("model", "model_name_or_path model.path model_name"),
    ("data", "dataset_name train_dataset train_files dataset"),
    (
        "reward",
        "reward_funcs reward_weights custom_reward_function.path custom_reward_function.name reward_model.model.path",
    ),
    ("precision", "bf16 fp16 dtype torch_dtype"),
    ("algo", "adv_estimator"),
    ("kl_beta", "kl_loss_coef kl_coef use_kl_loss"),
    ("lr", "learning_rate optim.lr"),
    ("lora_rank", "lora_r peft_config use_peft"),
    ("steps", "max_steps total_training_steps"),
    ("passes", "num_train_epochs total_epochs epochs"),
    ("teacher", "teacher_model teacher.model teacher_model_name_or_path"),
    ("wandb", "report_to project_name"),
    ("lora.targets", "target_modules lora_target_modules"),
    ("eval.patience", "early_stopping_patience"),
    ("prompts_per_step", "train_batch_size generation_batch_size gradient_accumulation_steps"),
    ("group_size", "num_generations rollout.n"),
    ("max_new_tokens", "max_completion_length max_response_length response_length max_tokens"),
    ("checkpoint_every", "save_steps save_freq"),
    ("deterministic", "full_determinism"),
    ("learners", "n_gpus_per_node nnodes num_processes"),
    ("tis", "vllm_importance_sampling_correction vllm_importance_sampling_mode rollout_is"),
    ("tis_cap", "vllm_importance_sampling_cap rollout_is_threshold tis_imp_ratio_cap"),
    ("prompts.max_tokens", "max_prompt_length"),
    ("prompts.over_long", "filter_overlong_prompts truncation"),
    ("prompts.max_pixels", "max_pixels"),
    ("prompts.column", "prompt_key"),
    ("prompts.variables", "chat_template_kwargs apply_chat_template_kwargs"),
    ("advantage.divide_by_std", "scale_rewards norm_adv_by_std_in_grpo"),
    ("advantage.lambda", "lam"),
    ("loss.clip_low", "epsilon clip_ratio clip_ratio_low cliprange"),
    ("loss.clip_high", "epsilon_high clip_ratio_high"),
    ("loss.dual_clip", "clip_ratio_c"),
    ("loss.aggregation", "loss_type loss_agg_mode"),
    ("loss.mask_truncated", "mask_truncated_completions"),
    ("loss.entropy_bonus", "entropy_coeff"),
    ("kl.estimator", "kl_loss_type kl_penalty"),
    ("critic.warmup_steps", "critic_warmup"),
    ("critic.lr", "critic.optim.lr critic.learning_rate"),
    ("critic.model", "critic.model.path"),
    ("optimizer.beta1", "adam_beta1"),
    ("optimizer.beta2", "adam_beta2"),
    ("optimizer.eps", "adam_epsilon optimizer.epsilon"),
    ("rollout.precision", "rollout.dtype"),
    ("lora.alpha", "lora_alpha"),
    ("optimizer.max_grad_norm", "grad_clip"),
    ("optimizer.schedule", "lr_scheduler_type warmup_style"),
    ("optimizer.warmup_steps", "warmup_ratio lr_warmup_steps lr_warmup_steps_ratio"),
    ("learner.epochs", "num_iterations ppo_epochs num_ppo_epochs"),
    ("learner.minibatches", "ppo_mini_batch_size steps_per_generation"),
    (
        "learner.micro_batch_tokens",
        "per_device_train_batch_size ppo_max_token_len_per_gpu ppo_micro_batch_size_per_gpu",
    ),
    ("learner.activation_checkpointing", "gradient_checkpointing enable_gradient_checkpointing"),
    ("rollout.cache_gb", "gpu_memory_utilization vllm_gpu_memory_utilization"),
    ("eval.every", "eval_steps eval.steps test_freq"),
    ("eval.data", "eval_dataset val_files"),
];

/// Our setting for one of theirs, given as a key or as a flag. The longest end that fits decides.
pub fn our_name_for(theirs: &str) -> Option<&'static str> {
    let key = format!(".{}", theirs.trim_start_matches(['-', '+']).to_lowercase().replace('-', "_"));
    let all = NAMES.into_iter().flat_map(|(ours, names)| names.split(' ').map(move |name| (ours, name)));
    all.filter(|(_, name)| key.ends_with(&format!(".{name}"))).max_by_key(|(_, name)| name.len()).map(|(ours, _)| ours)
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_name_that_is_suggested_exists() {
        assert!(super::NAMES.iter().all(|(ours, _)| crate::config::Overrides::setting(ours).is_ok()));
    }
}
