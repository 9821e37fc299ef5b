//! What the manual points to exists: pages, headings, files, packages and messages.

use std::fs;
use std::path::Path;

use metaroce_examples::{FOLDERS, commands, files, root};

/// `page` without its blocks of code.
fn prose(page: &str) -> String {
    page.split("```").step_by(2).collect()
}

/// The text between backticks.
fn code_spans(prose: &str) -> impl Iterator<Item = &str> {
    prose.split('`').skip(1).step_by(2)
}

/// Whether `page` has a heading for which GitHub makes `anchor`.
fn has_anchor(page: &str, anchor: &str) -> bool {
    prose(page).lines().filter(|line| line.starts_with('#')).any(|line| {
        let heading = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        heading.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "") == anchor
    })
}

/// Whether the link to `target`, on the page at `from`, leads somewhere.
fn leads_somewhere(from: &Path, target: &str) -> bool {
    let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
    let path = if file.is_empty() { from.into() } else { from.with_file_name(file) };
    match anchor {
        "" => path.exists(),
        _ => fs::read_to_string(path).is_ok_and(|page| has_anchor(&page, anchor)),
    }
}

/// Fails with all that `faults` finds in the files that end in `.extension`.
#[track_caller]
fn assert_no_faults(extension: &str, faults: impl Fn(&Path, &str) -> Vec<String>) {
    let (files, mut found) = (files(extension), String::new());
    for (path, text) in &files {
        found.extend(faults(path, text).iter().map(|it| format!("\n{}: {it}", path.display())));
    }
    assert!(!files.is_empty() && found.is_empty(), "{found}");
}

#[test]
fn every_link_leads_somewhere() {
    let readme = root().join("README.md");
    assert!(!leads_somewhere(&readme, "docs/none.md") && !leads_somewhere(&readme, "#none"));
    assert_no_faults("md", |path, page| {
        let prose = prose(page);
        let targets = prose.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        let broken = targets.filter(|it| !it.contains("://") && !leads_somewhere(path, it));
        broken.map(String::from).collect()
    });
}

#[test]
fn the_readme_leads_to_every_page() {
    let readme = fs::read_to_string(root().join("README.md")).unwrap();
    let docs = root().join("docs");
    for (path, _) in files("md").iter().filter(|(path, _)| path.parent() == Some(&docs)) {
        let name = path.strip_prefix(root()).unwrap().display();
        assert!(readme.contains(&format!("]({name})")), "{name}");
    }
}

#[test]
fn the_paths_that_pages_and_comments_name_exist() {
    let is_placeholder =
        |name: &str| name.len() > 1 && name.bytes().all(|it| it.is_ascii_uppercase());
    let missing = |text: &str, folders: &[&str]| {
        let words = code_spans(text).filter_map(|span| span.split(' ').next());
        let paths = words.filter(|it| it.split_once('/').is_some_and(|it| folders.contains(&it.0)));
        let is_pattern = |path: &str| path.contains('*') || path.split('/').any(is_placeholder);
        let missing = paths.filter(|path| !is_pattern(path) && !root().join(path).exists());
        missing.map(String::from).collect::<Vec<_>>()
    };
    assert_no_faults("md", |_, page| missing(&prose(page), &FOLDERS));
    assert_no_faults("rs", |_, code| {
        let comments = code.lines().filter(|line| line.trim_start().starts_with("//"));
        comments.flat_map(|line| missing(line, &["docs"])).collect()
    });
}

#[test]
fn cargo_is_given_packages_and_examples_that_exist() {
    let lock = fs::read_to_string(root().join("Cargo.lock")).unwrap();
    assert_no_faults("md", |_, page| {
        let mut lines = commands(page);
        lines.extend(code_spans(&prose(page)).map(|it| it.split(' ').map(String::from).collect()));
        lines.retain(|words| words.iter().any(|word| word == "cargo"));
        let is_wrong = |pair: &&[String]| match (pair[0].as_str(), &pair[1]) {
            ("-p", name) => !lock.contains(&format!("name = \"{name}\"")),
            ("--example", name) => !root().join(format!("examples/{name}.rs")).exists(),
            _ => false,
        };
        lines.iter().flat_map(|it| it.windows(2)).filter(is_wrong).map(|it| it.join(" ")).collect()
    });
}

#[test]
fn every_page_with_a_program_is_a_doctest() {
    let code: String = files("rs").into_iter().map(|(_, code)| code).collect();
    let doctests = Vec::from_iter(
        code.lines()
            .filter(|line| line.contains("#[doc = include_str!") || line.ends_with(".md\",")),
    );
    for (path, _) in files("md").iter().filter(|(_, page)| page.contains("```rust")) {
        let name = format!("../{}\"", path.strip_prefix(root()).unwrap().display());
        assert!(doctests.iter().any(|line| line.contains(&name)), "add {path:?} to manual.rs");
    }
}

#[test]
fn the_messages_that_operators_look_up_are_those_of_the_code() {
    let is_product = |path: &Path| path.components().any(|part| part.as_os_str() == "src");
    let code: String =
        files("rs").into_iter().filter(|(path, _)| is_product(path)).map(|it| it.1).collect();
    let page = fs::read_to_string(root().join("docs/operations.md")).unwrap();
    let section = page.split("\n## ").find(|it| it.starts_with("Messages\n")).unwrap();
    let cells = section.lines().filter_map(|row| row.split('|').nth(1));
    let messages = Vec::from_iter(cells.flat_map(code_spans));
    assert!(messages.len() > 10);
    for message in messages {
        // The words `A` and `B` stand for addresses and names.
        for part in format!(" {message}").replace(" B", " A").split(" A") {
            assert!(code.contains(part.trim()), "no message has {part:?}");
        }
    }
}
