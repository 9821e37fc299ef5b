//! Finding and running other programs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};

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

/// Asks until `ready` says yes, and fails with "timed out waiting for `what`" after `limit`.
pub(crate) fn wait_for(
    what: &str,
    limit: Duration,
    mut ready: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let start = Instant::now();
    while !ready()? {
        ensure!(start.elapsed() < limit, "timed out waiting for {what}");
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// A program in the background, killed when dropped. It prints to files, which never block it.
#[derive(Debug)]
pub(crate) struct Job {
    name: String,
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Job {
    pub(crate) fn spawn(name: &str, command: &mut Command) -> Result<Self> {
        let (stdout, stderr) = (scratch_file("")?, scratch_file("")?);
        command.stdin(Stdio::null()).stdout(File::create(&stdout)?).stderr(File::create(&stderr)?);
        let child = command.spawn().with_context(|| format!("cannot start {name}"))?;
        Ok(Self { name: name.to_owned(), child, stdout, stderr })
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// Whether it still runs. If it has failed, the error holds its complaint.
    pub(crate) fn running(&mut self) -> Result<bool> {
        match self.child.try_wait()? {
            Some(status) if !status.success() => {
                let complaint = fs::read_to_string(&self.stderr)?;
                let lines: Vec<_> = complaint.lines().map(str::trim).take(8).collect();
                bail!("{} failed ({status}): {}", self.name, lines.join(" "))
            }
            status => Ok(status.is_none()),
        }
    }

    /// Waits for it to end. Says whether it succeeded, and returns all that it printed.
    pub(crate) fn outcome(mut self, limit: Duration) -> Result<(bool, String)> {
        wait_for(&format!("{} to end", self.name), limit, || Ok(self.child.try_wait()?.is_some()))?;
        let text = fs::read_to_string(&self.stdout)? + &fs::read_to_string(&self.stderr)?;
        Ok((self.child.wait()?.success(), text))
    }

    /// Waits for it to succeed, and returns its standard output.
    pub(crate) fn finish(mut self, limit: Duration) -> Result<String> {
        wait_for(&format!("{} to end", self.name), limit, || Ok(!self.running()?))?;
        Ok(fs::read_to_string(&self.stdout)?)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // Whatever survives this ends with the sandbox.
        let _ = self.child.kill();
        let _ = self.child.wait();
        let _ = fs::remove_file(&self.stdout);
        let _ = fs::remove_file(&self.stderr);
    }
}
