//! The text of a file, and errors that point into it.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::LoadError;
use crate::profile::schema::SETTINGS;

/// The most characters of the file that a message repeats.
const MAX_EXCERPT: usize = 60;

#[derive(Clone, Copy)]
pub(super) struct Source<'a>(pub(super) &'a str);

/// A key and its value.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub(super) source: Source<'a>,
    pub(super) key: &'a str,
    /// The offset of the key, or for an element of a list, of that element.
    pub(super) at: usize,
    pub(super) value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Source<'a> {
    pub(super) fn parse(self) -> Result<DeTable<'a>, LoadError> {
        DeTable::parse(self.0).map(Spanned::into_inner).map_err(|error| self.syntax_error(&error))
    }

    /// The entries of `table` in the order of the file.
    pub(super) fn entries(self, table: &'a DeTable<'a>) -> Vec<Entry<'a>> {
        let mut entries: Vec<_> = table
            .iter()
            .map(|(key, value)| Entry {
                source: self,
                key: key.get_ref(),
                at: key.span().start,
                value,
            })
            .collect();
        entries.sort_by_key(|entry| entry.at);
        entries
    }

    fn line(self, at: usize) -> usize {
        1 + self.0.bytes().take(at).filter(|&byte| byte == b'\n').count()
    }

    fn syntax_error(self, error: &toml::de::Error) -> LoadError {
        let reason = error.message();
        let Some(span) = error.span() else {
            return LoadError::new(format!("this is not valid TOML: {reason}"));
        };
        let line = self.line(span.start.min(self.0.trim_end().len()));
        let text = self.0.lines().nth(line - 1).unwrap_or_default().trim_matches([' ', '\t']);
        // The parser cannot know what was meant by `min_rto = 5ms` or `beta = 0,5`, but we can.
        let in_value = |(key, value): (&str, &str)| {
            let key = key.rsplit('.').next()?.trim();
            let setting = SETTINGS.iter().find(|setting| setting.key == key)?;
            DeValue::parse(value.split('#').next()?.trim()).is_err().then_some(setting)
        };
        let fix = match text.split_once('=').and_then(in_value) {
            _ if text.contains(['“', '”', '„', '‘', '’']) => {
                "use straight quotes".to_owned()
            }
            _ if text.contains(|c: char| c.is_whitespace() && !c.is_ascii()) => {
                "use plain spaces".to_owned()
            }
            _ if text.starts_with("```") => "remove this Markdown fence".to_owned(),
            Some(setting) => format!("{} must be {}", setting.name(), setting.range),
            None => reason.to_owned(),
        };
        LoadError {
            line: Some(line),
            ..LoadError::new(format!("`{}` is not valid TOML: {fix}", excerpt(text)))
        }
    }
}

impl<'a> Entry<'a> {
    pub(super) fn line(self) -> usize {
        self.source.line(self.at)
    }

    pub(super) fn error(self, message: impl Into<String>) -> LoadError {
        LoadError { line: Some(self.line()), ..LoadError::new(message) }
    }

    /// The error for a value, called `name`, that is not what is `allowed`.
    pub(super) fn must_be(self, name: &str, allowed: impl std::fmt::Display) -> LoadError {
        let value = match self.value.get_ref() {
            DeValue::Table(_) => "a table".to_owned(),
            DeValue::Array(_) => "a list".to_owned(),
            _ => excerpt(self.source.0.get(self.value.span()).unwrap_or_default()),
        };
        self.error(format!("{} is {value}, but must be {allowed}", excerpt(name)))
    }

    /// The error for a `name` that is not one of the `known` of its `kind`.
    pub(super) fn unknown(self, kind: &str, name: &str, known: &[&str]) -> LoadError {
        let name = excerpt(name);
        let fix = match nearest(&name, known) {
            Some(nearest) => format!("did you mean `{}`?", excerpt(nearest)),
            None => format!(
                "choose from {}",
                known.iter().map(|name| excerpt(name)).collect::<Vec<_>>().join(", ")
            ),
        };
        self.error(format!("unknown {kind} `{name}`; {fix}"))
    }

    /// The entries of the value, which must be a table like `[header]`.
    pub(super) fn table(self, header: &str) -> Result<Vec<Self>, LoadError> {
        match self.value.get_ref() {
            DeValue::Table(table) => Ok(self.source.entries(table)),
            _ => Err(self.must_be(self.key, format!("a table, written [{}]", excerpt(header)))),
        }
    }

    /// The value, which must be the name of one of the `known` profiles.
    pub(super) fn profile_name(self, known: &[&str]) -> Result<&'a str, LoadError> {
        match self.value.get_ref().as_str() {
            Some(name) if known.contains(&name) => Ok(name),
            Some(name) => Err(self.unknown(&format!("{} profile", self.key), name, known)),
            None => Err(self.must_be(self.key, "the name of a profile, such as \"local\"")),
        }
    }
}

/// The known name that `name` is most likely a slip for.
pub fn nearest<'k>(name: &str, known: &[&'k str]) -> Option<&'k str> {
    let name = name.to_lowercase();
    let likeness = |known: &str| strsim::normalized_damerau_levenshtein(&name, &excerpt(known));
    let (score, best) =
        known.iter().map(|known| (likeness(known), *known)).max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score >= 0.5).then_some(best)
}

/// Text from the file made fit for a message: short, on one line, with the invisible spelt out.
pub fn excerpt(text: &str) -> String {
    let mut shown = String::new();
    for (count, c) in text.chars().enumerate() {
        match c {
            _ if count == MAX_EXCERPT => return shown + "...",
            '"' | '\'' | '\\' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    shown
}
