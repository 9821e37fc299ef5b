//! Whether devices that start with this environment are protected.

use metaroce_verbs::Keys;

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
