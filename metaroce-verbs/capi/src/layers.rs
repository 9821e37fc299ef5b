//! Checks that the files of this crate keep the order that `lib.rs` describes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

type Module = Vec<String>;

/// The code of each module at and below `folder`, without its comments.
fn sources(folder: &Path, module: &[String], found: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let own = if ["mod", "lib"].contains(&&*name) {
            module.to_vec()
        } else {
            [module, &[name]].concat()
        };
        if path.is_dir() {
            sources(&path, &own, found);
        } else {
            let text = fs::read_to_string(path).unwrap();
            let code = text.lines().map(|line| line.split("//").next().unwrap_or_default());
            found.insert(own, code.collect::<Vec<_>>().join(" "));
        }
    }
}

/// The modules that `code`, which is that of `module`, names by a path.
fn used(module: &Module, code: &str, all: &BTreeMap<Module, String>) -> BTreeSet<Module> {
    let parent = &module[..module.len().saturating_sub(1)];
    let mut found = BTreeSet::new();
    for (start, base) in [("crate::", &[][..]), ("super::", parent), ("self::", module)] {
        for rest in code.split(start).skip(1) {
            let is_in_path = |c: char| c.is_alphanumeric() || "_:".contains(c);
            let (stem, after) = rest.split_at(rest.find(|c| !is_in_path(c)).unwrap_or(rest.len()));
            let group = after.strip_prefix('{').and_then(|group| group.split('}').next());
            for item in group.unwrap_or_default().split(',') {
                let full = format!("{stem}{}", item.trim());
                let mut path: Module = base
                    .iter()
                    .map(|name| &**name)
                    .chain(full.split("::"))
                    .map(Into::into)
                    .collect();
                while !all.contains_key(&path) {
                    path.pop();
                }
                found.insert(path);
            }
        }
    }
    found.remove(module);
    found
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut all = BTreeMap::new();
    sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut all);
    let mut left: BTreeMap<_, _> =
        all.iter().map(|(name, code)| (name, used(name, code, &all))).collect();
    assert!(left.values().map(BTreeSet::len).sum::<usize>() > all.len(), "no imports were found");
    while let Some(lowest) =
        left.iter().find(|(_, uses)| uses.iter().all(|it| !left.contains_key(it)))
    {
        let name = *lowest.0;
        left.remove(name);
    }
    assert!(left.is_empty(), "these are in a circle, or above one: {:?}", left.keys());
}
