//! Scenarios that users write, in TOML: `schema` reads one, `plan` checks it, `simulate` runs it
//! and `summary` reports on it.

mod plan;
mod schema;
mod simulate;
mod summary;
#[cfg(test)]
mod tests;
mod traffic;
mod values;

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use metaroce::profile::text::{decode, excerpt, nearest, normalize};
use serde::Deserialize;
use toml::Spanned;
use toml::de::DeTable;

pub(crate) use self::plan::Plan;
use crate::Error;

/// The latest version of the format.
const VERSION: u32 = 1;
const MAX_BYTES: u64 = 1 << 20;
/// The most characters of a parser's message that are repeated, since it may quote the file.
const MAX_MESSAGE: usize = 300;

/// What is wrong with a file, and which of its bytes show it.
struct Flaw {
    place: Option<Range<usize>>,
    why: String,
}

impl Flaw {
    fn at<T>(item: &Spanned<T>, why: impl ToString) -> Self {
        Self { place: Some(item.span()), why: why.to_string() }
    }

    fn of_file(why: impl ToString) -> Self {
        Self { place: None, why: why.to_string() }
    }
}

impl From<toml::de::Error> for Flaw {
    fn from(error: toml::de::Error) -> Self {
        let place = error.span().filter(|span| *span != (0..0));
        let why = match error.message().split_once("`, expected ") {
            Some((unknown, known)) if unknown.starts_with("unknown ") => {
                let (kind, name) = unknown.split_once('`').unwrap_or_default();
                let kind = if kind.contains("field") { "key" } else { "value" };
                unknown_name(kind, name, &Vec::from_iter(known.split('`').skip(1).step_by(2)))
            }
            _ => {
                let words = error.message().chars().take(MAX_MESSAGE);
                let words: String = words.map(|c| if c.is_control() { ' ' } else { c }).collect();
                let words = words.replace("missing field", "missing key");
                words.replace("a sequence", "a list of tables, each in double brackets")
            }
        };
        Self { place, why }
    }
}

/// Says that `name` is no known `kind`, and what may have been meant.
pub(crate) fn unknown_name(kind: &str, name: &str, known: &[&str]) -> String {
    let name = excerpt(name);
    match nearest(&name, known) {
        Some(meant) => format!("unknown {kind} `{name}`; did you mean `{meant}`?"),
        None => format!("unknown {kind} `{name}`; choose from {}", known.join(", ")),
    }
}

pub(crate) fn load(path: &Path) -> Result<Plan, Error> {
    let name = path.display().to_string();
    let invalid = |why: String| Error::Invalid(format!("{name}: {why}"));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| invalid(format!("cannot read the scenario: {error}")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(invalid(format!("a scenario may hold at most {} MiB", MAX_BYTES >> 20)));
    }
    parse(&name, &decode(&bytes).map_err(|error| invalid(error.message))?)
}

/// Reads and checks the scenario in `text`. An error starts with `name` and the line.
pub(crate) fn parse(name: &str, text: &str) -> Result<Plan, Error> {
    let text = normalize(text);
    let plan = check_version(&text).and_then(|()| Plan::new(toml::from_str(&text)?));
    plan.map_err(|Flaw { place, why }| {
        let Some(place) = place else { return Error::Invalid(format!("{name}: {why}")) };
        let before = text.bytes().take(place.start.min(text.trim_end().len()));
        let line = before.filter(|&byte| byte == b'\n').count();
        let shown = text.lines().nth(line).unwrap_or_default().trim_ascii();
        let why = paste_damage(shown).filter(|_| DeTable::parse(&text).is_err()).unwrap_or(&why);
        Error::Invalid(format!("{name}:{}: at `{}`: {why}", line + 1, excerpt(shown)))
    })
}

/// What to do about a `line` that was copied from a page. The parser would name another cause.
fn paste_damage(line: &str) -> Option<&'static str> {
    let code = line.split('#').next()?;
    if code.starts_with("```") {
        Some("remove this Markdown fence")
    } else if code.contains(['“', '”', '„', '‘', '’']) {
        Some("use straight quotes")
    } else {
        code.contains(|c: char| c.is_whitespace() && !c.is_ascii()).then_some("use plain spaces")
    }
}

/// A later version may have other keys, so this comes before any complaint about those.
fn check_version(text: &str) -> Result<(), Flaw> {
    #[derive(Deserialize)]
    struct Head {
        version: Option<Spanned<values::Whole<1, { u32::MAX }>>>,
    }
    match toml::from_str::<Head>(text)?.version {
        Some(version) if version.get_ref().0 > VERSION => {
            Err(Flaw::at(&version, format!("this release reads scenarios up to version {VERSION}")))
        }
        _ => Ok(()),
    }
}
