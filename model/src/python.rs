//! Finds the Python that belongs to a PyTorch. The build script uses this file too.

use std::path::Path;
use std::process::Command;

/// `torch` is that package's folder, which an environment keeps in `lib/python3.N/site-packages`.
pub fn beside(torch: &Path) -> Command {
    let own = torch.ancestors().nth(4).map(|prefix| prefix.join("bin/python3")).filter(|python| python.exists());
    let mut command = Command::new(own.unwrap_or("python3".into()));
    command.arg("-B").env("PYTHONPATH", torch.parent().unwrap_or(torch));
    command
}
