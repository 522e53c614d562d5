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
fn a_bad_setting_is_named_with_its_fix() {
    for (toml, expected) in [
        ("stalenes = 1", "unknown setting `stalenes`; did you mean `staleness`?"),
        ("epochs = 2", "did you mean `learner.epochs`?"),
        ("[optimizer]\nlearning_rate = 0.1", "did you mean `lr`?"),
        ("tis = 'tokens'", "`tis` cannot be \"tokens\": expected one of `none`, `token`, `token-tis`"),
        ("steps = -1", "`steps` cannot be -1: expected a whole number from 0"),
        ("staleness = 1.5", "`staleness` cannot be 1.5"),
        ("lr = nan", "`lr` is NaN, and must be from 0 to 1"),
        ("seed = 1\nlr = = 2", "line 2"),
        ("format = 2", "upgrade Stagger"),
        ("temperature = 0", "greedy samples have no gradient"),
        ("top_k = 2", "would bias every importance ratio"),
        ("deterministic = true\nlate = 'drop'", "needs `--late wait`"),
    ] {
        let message = refusal(toml);
        assert!(message.contains(expected) && !message.contains('\n'), "{toml}: {message}");
    }
}
