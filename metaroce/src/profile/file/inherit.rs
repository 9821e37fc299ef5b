//! Builds each profile of a file from its base and the settings that the file changes.

use super::LoadError;
use super::source::{Entry, excerpt};
use crate::profile::setting::{Setting, Value};
use crate::profile::{Profile, Profiles};

/// The base of a new profile that names none.
const USUAL_BASE: &str = "local";

/// What a file says about one profile.
pub(super) struct Draft<'a> {
    pub(super) table: Entry<'a>,
    pub(super) base: Option<(&'a str, Entry<'a>)>,
    pub(super) changes: Vec<Change<'a>>,
}

/// One setting that a file gives.
pub(super) struct Change<'a> {
    pub(super) setting: &'static Setting,
    pub(super) value: Value,
    pub(super) entry: Entry<'a>,
}

/// Adds the drafts to the built-in profiles, each after its base.
pub(super) fn resolve(mut waiting: Vec<Draft<'_>>) -> Result<Profiles, LoadError> {
    let mut profiles = Profiles::default();
    while !waiting.is_empty() {
        // Follow the bases to one that is complete; meeting a draft twice means a cycle.
        let mut chain = vec![0];
        let mut last = 0;
        loop {
            let base = waiting[last].base_name(&profiles);
            match waiting.iter().position(|draft| draft.table.key == base) {
                // A built-in profile that is its own base is being tuned.
                Some(next) if next == last && profiles.get(base).is_some() => break,
                Some(next) => last = next,
                None => break,
            }
            if let Some(start) = chain.iter().position(|&index| index == last) {
                return Err(cycle(&waiting, &chain[start..]));
            }
            chain.push(last);
        }
        let draft = waiting.remove(last);
        let profile = draft.complete(&profiles)?;
        profiles = profiles.with_profile(draft.table.key, profile);
    }
    Ok(profiles)
}

fn cycle(drafts: &[Draft<'_>], members: &[usize]) -> LoadError {
    let members = || members.iter().map(|&index| &drafts[index]);
    let names: Vec<_> = members().chain(members().take(1)).map(|draft| draft.table.key).collect();
    let place = members().find_map(|draft| draft.base).map_or(drafts[0].table, |(_, entry)| entry);
    let circle = excerpt(&names.join(" -> "));
    place.error(format!("base goes in a circle ({circle}); give one of them a base outside it"))
}

impl<'a> Draft<'a> {
    fn base_name(&self, complete: &Profiles) -> &'a str {
        match self.base {
            Some((name, _)) => name,
            None if complete.get(self.table.key).is_some() => self.table.key,
            None => USUAL_BASE,
        }
    }

    fn complete(&self, profiles: &Profiles) -> Result<Profile, LoadError> {
        let base = profiles.require(self.base_name(profiles));
        let mut profile =
            Profile::clone(base.map_err(|error| self.table.error(error.to_string()))?);
        for Change { setting, value, entry } in &self.changes {
            (setting.set)(&mut profile, *value)
                .ok_or_else(|| entry.must_be(&setting.name(), &setting.range))?;
        }
        profile.validate().map_err(|error| {
            // The base was valid, so this draft changed one of the settings that clash.
            let given =
                |name: &str| self.changes.iter().find(|change| change.setting.name() == name);
            let culprit = given(&error.setting)
                .or_else(|| error.limited_by.iter().find_map(|name| given(name)));
            culprit.map_or(self.table, |change| change.entry).error(error.to_string())
        })?;
        Ok(profile)
    }
}
