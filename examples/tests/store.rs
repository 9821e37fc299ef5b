//! The `store` example, run as processes. This program contains it and runs itself.

#[path = "../store.rs"]
mod example;

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};

const ROLE: &str = "METAROCE_RUN_EXAMPLE";

fn store(args: &[&str]) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--clients", "8", "--requests", "100"]).args(args).env_clear().env(ROLE, "1");
    command
}

fn says(args: &[&str], words: &str) -> bool {
    let output = store(args).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    print!("{text}");
    text.contains(words) && output.status.success() != text.contains("store: ")
}

fn main() -> ExitCode {
    if env::var_os(ROLE).is_some() {
        return example::main();
    }
    assert!(says(&[], "every value correct"));

    // An address of our own, so that the port stays closed once the server has gone.
    let host = format!("127.70.{}.1:0", std::process::id() as u8);
    let mut server = store(&["--listen", &host]).stdout(Stdio::piped()).spawn().unwrap();
    let greeting = BufReader::new(server.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let client = ["--connect", greeting.trim_start_matches("listening on ")];
    let served = says(&client, "every value correct");
    server.kill().and_then(|()| server.wait()).unwrap();
    assert!(served && says(&client, "nothing listens"));
    ExitCode::SUCCESS
}
