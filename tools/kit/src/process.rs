//! Other programs: started in the background, waited for within a limit, and never left behind.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
pub use nix::sys::signal::Signal;
use nix::sys::signal::kill;
use nix::unistd::Pid;

/// How long a job that is dropped has to end by itself. `mpirun` needs that to end its ranks.
const GRACE: Duration = Duration::from_secs(3);
/// How many of a failed job's last lines go into the error.
const COMPLAINT_LINES: usize = 8;

/// Asks until `ready` says yes, and fails with "timed out waiting for `what`" after `limit`.
pub fn wait_for(what: &str, limit: Duration, ready: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_with_pause(Duration::from_millis(5), what, limit, ready)
}

/// The same, with this `pause` between two questions.
pub fn wait_with_pause(
    pause: Duration,
    what: &str,
    limit: Duration,
    mut ready: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let start = Instant::now();
    while !ready()? {
        ensure!(start.elapsed() < limit, "timed out waiting for {what}");
        sleep(pause);
    }
    Ok(())
}

/// What a server listens with.
#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    /// A socket in the state LISTEN.
    Tcp,
    /// A socket that is bound and not connected.
    Udp,
}

impl Protocol {
    /// Whether anything listens on `port` in the calling thread's network namespace. To connect
    /// would also tell, but a server would take that for its client.
    pub fn listens_on(self, port: u16) -> Result<bool> {
        let (table, listening) = match self {
            Self::Tcp => ("/proc/thread-self/net/tcp", "0A"),
            Self::Udp => ("/proc/thread-self/net/udp", "07"),
        };
        // A kernel without IPv6 has no second table.
        let sockets = fs::read_to_string(table)?
            + &fs::read_to_string(format!("{table}6")).unwrap_or_default();
        let port = format!(":{port:04X}");
        Ok(sockets.lines().any(|line| {
            let fields = Vec::from_iter(line.split_whitespace());
            matches!(fields[..], [_, local, _, state, ..] if local.ends_with(&port) && state == listening)
        }))
    }
}

/// A program in the background, which ends when this is dropped. It prints to files, which unlike
/// pipes never block it.
#[derive(Debug)]
pub struct Job {
    name: String,
    child: Child,
    stdout: File,
    stderr: File,
}

impl Job {
    /// Starts `command` with nothing to read. Errors will call it `name`.
    pub fn spawn(name: &str, command: &mut Command) -> Result<Self> {
        Self::spawn_with_input(name, command.stdin(Stdio::null()))
    }

    /// The same, but its standard input is the one that `command` has been given.
    pub fn spawn_with_input(name: &str, command: &mut Command) -> Result<Self> {
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let child = command.spawn().with_context(|| format!("cannot start {name}"))?;
        Ok(Self { name: name.to_owned(), child, stdout, stderr })
    }

    /// Its process number.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends it `signal`, unless it has ended.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        if !self.has_ended()? {
            kill(Pid::from_raw(self.id().cast_signed()), signal)?;
        }
        Ok(())
    }

    /// Whether it still runs. If it has failed, the error holds its complaint.
    pub fn running(&mut self) -> Result<bool> {
        let Some(status) = self.child.try_wait()? else { return Ok(true) };
        if status.success() {
            return Ok(false);
        }
        // Some programs complain on standard output.
        let said = Some(text(&self.stderr)?).filter(|said| !said.trim().is_empty());
        let said = said.map_or_else(|| self.stdout(), Ok)?;
        let lines = Vec::from_iter(
            said.lines().map(str::trim).filter(|line| line.contains(char::is_alphabetic)),
        );
        let last = &lines[lines.len().saturating_sub(COMPLAINT_LINES)..];
        bail!("{} ended with {status}: {}", self.name, last.join(" "))
    }

    /// What it has printed on standard output so far.
    pub fn stdout(&self) -> Result<String> {
        text(&self.stdout)
    }

    /// Waits for it to succeed, and returns its standard output.
    pub fn finish(mut self, limit: Duration) -> Result<String> {
        wait_for(&format!("{} to end", self.name), limit, || Ok(!self.running()?))?;
        self.stdout()
    }

    /// Waits for it to end. Says whether it succeeded, and returns all that it printed.
    pub fn outcome(mut self, limit: Duration) -> Result<(bool, String)> {
        wait_for(&format!("{} to end", self.name), limit, || self.has_ended())?;
        Ok((self.child.wait()?.success(), self.stdout()? + &text(&self.stderr)?))
    }

    fn has_ended(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_some())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.signal(Signal::SIGTERM);
        let _ = wait_for("it to end", GRACE, || self.has_ended());
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// All of `file`. This leaves its offset alone, which the job shares.
fn text(file: &File) -> Result<String> {
    let mut bytes = vec![0; file.metadata()?.len().try_into()?];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, UdpSocket};
    use std::path::Path;

    use super::*;

    const HANG: Duration = Duration::from_secs(60);

    fn shell(script: &str) -> Job {
        Job::spawn("it", Command::new("sh").args(["-c", script])).unwrap()
    }

    #[test]
    fn a_job_gives_its_output_or_its_complaint() {
        assert_eq!(shell("echo a; echo b >&2").finish(HANG).unwrap(), "a\n");
        assert_eq!(
            shell("echo a; echo b >&2; false").outcome(HANG).unwrap(),
            (false, "a\nb\n".into())
        );
        for script in ["echo a; echo bad >&2; exit 3", "echo bad; echo ---; exit 3"] {
            let error = shell(script).finish(HANG).unwrap_err();
            assert_eq!(error.to_string(), "it ended with exit status: 3: bad");
        }
    }

    #[test]
    fn a_job_that_takes_too_long_is_ended() {
        let job = shell("exec sleep 600");
        let entry = format!("/proc/{}", job.id());
        let error = job.finish(Duration::ZERO).unwrap_err();
        assert_eq!(error.to_string(), "timed out waiting for it to end");
        assert!(!Path::new(&entry).exists());
    }

    #[test]
    fn listeners_are_seen() {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        for (protocol, address) in
            [(Protocol::Tcp, tcp.local_addr()), (Protocol::Udp, udp.local_addr())]
        {
            // The kernel's table may skip a socket while others come and go.
            let port = address.unwrap().port();
            wait_for("the listener", HANG, || protocol.listens_on(port)).unwrap();
            assert!(!protocol.listens_on(0).unwrap());
        }
    }
}
