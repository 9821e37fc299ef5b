//! Keeps `docs/configuration.md` true.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::presets::presets;
use super::schema::SETTINGS;

/// The page's path and text. `None` in the published crate, which has no manual; only that has a
/// `Cargo.toml.orig`.
fn page() -> Option<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    if root.join("Cargo.toml.orig").exists() {
        eprintln!("not checked: the published crate does not include the manual");
        return None;
    }
    let path = root.join("../docs/configuration.md");
    let text = fs::read_to_string(&path).expect("the manual has this page");
    Some((path, text.replace("\r\n", "\n")))
}

fn table() -> String {
    let presets = presets();
    let row = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let mut header = vec!["Setting".to_owned()];
    header.extend(presets.iter().map(|(name, _)| format!("`{name}`")));
    header.extend(["Range", "Spec", "Meaning"].map(String::from));
    let mut table = row(&header) + &"|---".repeat(header.len()) + "|\n";
    for setting in SETTINGS {
        let mut cells = vec![format!("`{}`", setting.name())];
        cells.extend(presets.iter().map(|(_, profile)| (setting.get)(profile).to_string()));
        let range = setting
            .range
            .to_string()
            .replace("a whole number from ", "")
            .replace("a time from ", "");
        let meaning = setting.meaning.trim().replace("[`", "`").replace("`]", "`");
        cells.extend([range, setting.spec.to_owned(), meaning]);
        table += &row(&cells);
    }
    table
}

#[test]
fn the_table_of_settings_matches_the_code() {
    let Some((path, text)) = page() else { return };
    let start = text.find("| Setting |").expect("the page has the table");
    let end = text[start..].find("\n\n").map_or(text.len(), |length| start + length + 1);
    let table = table();
    if env::var_os("UPDATE_DOCS").is_some() {
        // Replaced in one step, because the other test may be reading the page.
        let new = path.with_extension("new");
        fs::write(&new, [&text[..start], &table, &text[end..]].concat()).unwrap();
        return fs::rename(new, path).unwrap();
    }
    assert!(
        text[start..end] == table,
        "docs/configuration.md is out of date; `UPDATE_DOCS=1 cargo test -p metaroce --lib manual` writes this table:\n\n{table}"
    );
}

#[test]
#[cfg(feature = "toml")]
fn the_examples_load() {
    let Some((_, text)) = page() else { return };
    let examples: Vec<_> =
        text.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(!examples.is_empty());
    for example in examples {
        assert_eq!(super::Profiles::from_toml(example).err(), None);
    }
}
