use stagger_common::Config;
use stagger_common::config::{Overrides, Staleness, Tis};

fn refusal(toml: &str) -> String {
    let error = Config::from_toml(toml).and_then(|config| config.check_for_training()).unwrap_err();
    format!("{error:#}")
}

#[test]
fn flags_win_over_the_file_and_the_file_over_defaults() {
    let file = Overrides::from_toml("lr = 1\nsteps = 5\n[learner]\nepochs = 3").unwrap();
    let mut flags = Overrides::default();
    for (key, text) in [("steps", "7"), ("tis", "seq-tis"), ("model", "123"), ("Tis-Cap", ".5"), ("staleness", "inf")] {
        flags.set(key, text).unwrap();
    }
    let config = file.then(&flags).resolve().unwrap();
    assert_eq!((config.lr, config.steps, config.learner.epochs, config.group_size), (1.0, 7, 3, 8));
    assert_eq!((config.tis, config.tis_cap, config.staleness), (Tis::SeqTis, 0.5, Staleness::Unbounded));
    assert_eq!(config.model, "123");
    assert_eq!(Config::from_toml(&config.to_toml()).unwrap(), config);
}

#[test]
fn the_bound_is_automatic_unless_the_run_is_deterministic_or_has_its_own() {
    let [plain, exact] = ["", "deterministic = true"].map(|toml| Overrides::from_toml(toml).unwrap());
    let stored = |toml: &str| Config::from_toml(toml).unwrap().to_overrides();
    for (given, expected) in [
        (plain.clone(), Staleness::Auto),
        (exact.clone(), Staleness::Bounded(1)),
        (stored("").then(&exact), Staleness::Bounded(1)),
        (stored("staleness = 3").then(&exact), Staleness::Bounded(3)),
        (stored("staleness = 1").then(&plain), Staleness::Bounded(1)),
    ] {
        assert_eq!(given.resolve().unwrap().staleness, expected);
    }
    assert!(refusal("deterministic = true\nstaleness = 'auto'").contains("given as a number"));
}

#[test]
fn a_bad_setting_is_named_with_its_fix() {
    for (toml, expected) in [
        ("stalenes = 1", "unknown setting `stalenes`; did you mean `staleness`?"),
        ("epochs = 2", "did you mean `passes` or `learner.epochs`?"),
        ("eval_every = 2", "did you mean `eval.every`?"),
        ("optimizer.epsilon = 0.1", "did you mean `optimizer.eps`?"),
        ("critic.optim.lr = 0.1", "did you mean `critic.lr`?"),
        ("learner.lr = 0.1", "did you mean `lr`?"),
        ("min_new_tokens = 2", "unknown setting `min_new_tokens`; `launch settings` lists them all"),
        ("wandb.name = 'first'", "`launch settings` lists them all"),
        ("[optimizer]\nlearning_rate = 0.1", "did you mean `lr`?"),
        ("tis = 'tokens'", "`tis` cannot be \"tokens\": expected one of `none`, `token`, `token-tis`"),
        ("steps = -1", "`steps` cannot be -1: expected a whole number from 0"),
        ("staleness = 1.5", "`staleness` cannot be 1.5"),
        ("lr = nan", "`lr` is NaN, and must be from 0 to 1"),
        ("seed = 1\nlr = = 2", "line 2"),
        ("format = 3", "upgrade Stagger"),
        ("reward = 'unexpected'", "there is no reward `unexpected`; use"),
        ("lr = 'fast'", "`lr` cannot be \"fast\": expected a number"),
        ("temperature = 0", "greedy samples have no gradient"),
        ("top_k = 2", "would bias every importance ratio"),
        ("deterministic = true\nlate = 'drop'", "needs `--late wait`"),
    ] {
        let message = refusal(toml);
        assert!(message.contains(expected) && !message.contains('\n'), "{toml}: {message}");
    }
}

#[test]
fn a_name_from_trl_or_verl_suggests_ours() {
    assert!(refusal("num_generations = 4").contains("did you mean `group_size`?"));
    assert!(refusal("[actor_rollout_ref.actor.optim]\nlr = 0.1").contains("did you mean `lr`?"));
    assert!(refusal("actor_rollout_ref.rollout.n = 4").contains("did you mean `group_size`?"));
}

#[test]
fn a_recipe_or_an_algorithm_over_a_stored_config_replaces_the_old_one_and_keeps_one_s_own_choices() {
    for (old, new) in [
        ("recipe = 'dapo'", "recipe = 'dr-grpo'"),
        ("recipe = 'rloo'", "recipe = ''"),
        ("algo = 'ppo'", "algo = 'grpo'"),
        ("algo = 'grpo'", "algo = 'ppo'"),
    ] {
        let stored = Config::from_toml(&format!("{old}\nloss.clip_low = 0.1")).unwrap().to_toml();
        let layered = Overrides::from_toml(&stored).unwrap().then(&Overrides::from_toml(new).unwrap());
        assert_eq!(layered.resolve().unwrap(), Config::from_toml(&format!("{new}\nloss.clip_low = 0.1")).unwrap());
    }
}

#[test]
fn only_a_url_s_host_is_shown_and_only_another_service_looks_different() {
    use stagger_common::config::keys::hidden;
    let shown = hidden("a=http://me:p@ss@host:1/x@y?pass_mark=0.9&API_KEY=k&u=http://z + http://plain:2/ + math");
    let (start, end) = ("a=http://host:1/[hidden]#", " + http://plain:2/ + math");
    assert!(shown.starts_with(start) && shown.ends_with(end) && shown.len() == start.len() + 4 + end.len(), "{shown}");
    assert_eq!(hidden(&shown), shown);
    let usual = hidden("http://h/a1b2c3d4e5f6g7h8/score?key=1&mark=5");
    assert_eq!(hidden("http://me:pw@h/z9y8x7w6v5u4t3s2/score?key=2&mark=5"), usual);
    assert_ne!(hidden("http://h/a1b2c3d4e5f6g7h8/grade?key=1&mark=5"), usual);
    assert_ne!(hidden("http://h/a1b2c3d4e5f6g7h8/score?key=1&mark=6"), usual);
}
