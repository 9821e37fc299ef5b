//! Whether devices that start with this environment are protected.

use metaroce_verbs::Keys;
use metaroce_verbs::monitor::{self, Target};
use serde_json::Value;

use super::finding::Finding;

const CHECK: &str = "key";

pub(super) fn examine() -> Finding {
    let logged = std::env::var_os("METAROCE_KEYLOG").is_some_and(|path| !path.is_empty());
    match Keys::or_from_env(None) {
        Ok(None) => Finding::ok(CHECK, "not protected: METAROCE_KEY_FILE names no key"),
        Ok(Some(_)) if logged => {
            let found = "protected with PSP, but the traffic keys are written to a file";
            Finding::warning(CHECK, found, "unset METAROCE_KEYLOG")
        }
        Ok(Some(keys)) => {
            let count = if keys.count() == 1 { "one key" } else { "two keys" };
            Finding::ok(CHECK, format_args!("protected with PSP, under {count}"))
        }
        Err(error) => Finding::from_error(CHECK, error, "check the path and the file's owner"),
    }
}

/// What the devices of this user's running programs say, if the environment names a key.
pub(super) fn running_devices() -> Option<Finding> {
    std::env::var_os("METAROCE_KEY_FILE").filter(|path| !path.is_empty())?;
    let read = |target: &Target| serde_json::from_str::<Value>(&target.snapshot().ok()?).ok();
    let devices: Vec<_> = monitor::targets().ok()?.iter().filter_map(read).collect();
    let protected = devices.iter().filter(|device| device["protected"] == true).count();
    let counters = devices.iter().filter_map(|device| device["counters"].as_object()).flatten();
    let refusals = counters.filter(|(name, _)| name.starts_with("psp_refused"));
    let refused = refusals.filter_map(|(_, count)| count.as_u64()).fold(0, u64::saturating_add);
    let found = format!(
        "{protected} of {} running devices are protected, and have refused {refused} datagrams",
        devices.len()
    );
    Some(Finding::ok("protection", found))
}
