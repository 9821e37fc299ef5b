//! Other people's words in what we print, made safe for a shell and for a terminal.

use std::fmt::Display;

/// `word` as a POSIX shell reads it back: one argument, whatever it holds.
pub(crate) fn quote(word: impl Display) -> String {
    let word = word.to_string();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "%+,-./:@_".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word;
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// `text` without the characters that a terminal would obey, which the name of an interface or of
/// a file may hold.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_back_what_was_quoted() {
        assert_eq!(quote("eth0.7"), "eth0.7");
        for word in ["", "a b", "it's", "$HOME;echo", "`echo`\\", "*", "~"] {
            let script = format!("printf '[%s]' {}", quote(word));
            let output = Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stdout), format!("[{word}]"));
        }
    }
}
