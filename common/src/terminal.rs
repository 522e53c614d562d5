//! Text for a person's terminal. Internal to Stagger.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Mutex;

use crate::config::keys;

/// Text that a terminal shows and does not obey. Lines and tabs stay, and so JSON stays the same JSON.
pub fn harmless(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && !matches!(c, '\n' | '\t') {
            shown += &format!("\\u{:04x}", u32::from(c));
        } else {
            shown.push(c);
        }
    }
    shown
}

/// A line on standard error. `eprintln!` would panic once nobody reads it, as after Ctrl-C under `| tee`, and so
/// lose the checkpoint.
pub fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", harmless(&keys::hidden(text)));
    crate::activity::heard();
}

/// Says each warning once, however often its cause is met.
pub fn warn(text: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().expect("nothing panics under this lock").insert(text.clone()) {
        say(&format!("warning: {text}"));
    }
}
