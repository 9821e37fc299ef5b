//! The programs that the lab runs, and the files that it gives them.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
pub(crate) use metaroce_toolkit::process::{Job, Signal, wait_for};

use crate::sandbox::SCRATCH;

/// How long anything may take that should be immediate. Only a hang reaches it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// Finds a system tool, also where an ordinary user's `PATH` does not look.
pub(crate) fn tool(name: &str) -> Result<PathBuf> {
    let package = match name {
        "nft" => "nftables",
        "mpirun" => "openmpi-bin",
        "ibv_rc_pingpong" => "ibverbs-utils",
        "rping" => "rdmacm-utils",
        _ => "iproute2",
    };
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
        .with_context(|| format!("`{name}` is missing; install the package {package}"))
}

/// Finds a program that was built along with this one.
pub(crate) fn sibling(name: &str) -> Result<PathBuf> {
    let path = env::current_exe()?.with_file_name(name);
    ensure!(
        path.is_file(),
        "{} is missing; `cargo build --workspace --bins --examples` makes it",
        path.display()
    );
    Ok(path)
}

/// Writes a new file in the lab's private directory.
pub(crate) fn scratch_file(contents: &str) -> Result<PathBuf> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    let path = Path::new(SCRATCH).join(format!("{}-{number}", std::process::id()));
    fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}
