//! Makes `cargo test` run the programs of the manual, and lets each tool's tests parse the command
//! lines that it shows. `tests/manual.rs` checks the rest.
#![forbid(unsafe_code)]

use std::fs;
use std::path::{Path, PathBuf};

macro_rules! doctests {
    ($($name:ident: $path:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!($path)]
        mod $name {}
    )*};
}

doctests! {
    readme: "../README.md",
    verbs_readme: "../metaroce-verbs/README.md",
    collectives_readme: "../metaroce-verbs/collectives/README.md",
    tutorial: "../docs/tutorial.md",
    async_connections: "../docs/async.md",
    verbs: "../docs/verbs.md",
    connecting: "../docs/connecting.md",
    collectives: "../docs/collectives.md",
    configuration: "../docs/configuration.md",
}

/// The folders of the repository, beside which a checkout may have anything.
pub const FOLDERS: [&str; 8] =
    ["docs", "examples", "fuzz", "metaroce", "metaroce-verbs", "packaging", "tests", "tools"];

/// The root of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is a folder of it")
}

/// The path and the text of each file of the repository whose name ends in `.extension`.
pub fn files(extension: &str) -> Vec<(PathBuf, String)> {
    let mut unvisited = Vec::from_iter(FOLDERS.map(|folder| root().join(folder)));
    unvisited.push(root().join("README.md"));
    let mut files = Vec::new();
    while let Some(path) = unvisited.pop() {
        let is_built = path.ends_with("target") || path.join("pyvenv.cfg").exists();
        if path.is_dir() && !path.is_symlink() && !is_built {
            unvisited.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|found| found == extension) {
            let text = fs::read_to_string(&path).unwrap();
            files.push((path, text));
        }
    }
    files
}

/// The simple commands in the shell blocks of `page`, as words. A variable reads as `1`.
pub fn commands(page: &str) -> Vec<Vec<String>> {
    let page = page.replace("\\\n", " ");
    let lines = page.split("```").skip(1).step_by(2).flat_map(|block| {
        let (language, body) = block.split_once('\n').unwrap_or_default();
        body.lines().filter_map(move |line| match language {
            "sh" => Some(line),
            "console" => line.strip_prefix("$ "),
            _ => None,
        })
    });
    let code = lines.filter_map(|line| line.split('#').next());
    let word = |word: &str| if word.starts_with('$') { "1" } else { word }.to_owned();
    code.flat_map(|line| line.split(['&', '|', ';', '(', ')', '\'', '>']))
        .map(|command| Vec::from_iter(command.split_whitespace().map(word)))
        .filter(|words| !words.is_empty())
        .collect()
}

/// Panics unless the manual shows `program`, and `Cli` accepts it each time. It may stand behind a
/// launcher such as `mpirun`.
pub fn assert_command_lines_parse<Cli: clap::Parser>(program: &str) {
    let mut count = 0;
    for (path, page) in files("md") {
        for words in commands(&page).iter().filter(|words| words[0] != "cargo") {
            let is_option = |word: &String| word.starts_with("--") && word != "--";
            let is_value = |at: usize| words[..at].last().is_some_and(is_option);
            let is_start = |&at: &usize| Path::new(&words[at]).ends_with(program) && !is_value(at);
            for start in (0..words.len()).filter(is_start) {
                // What was asked for with `--help` comes as an error too, but not on stderr.
                if let Err(error) = Cli::try_parse_from(&words[start..]) {
                    assert!(!error.use_stderr(), "{path:?}: {}: {error}", words.join(" "));
                }
                count += 1;
            }
        }
    }
    assert!(count > 0, "the manual never shows {program}");
}
