//! Checks our declarations against the installed headers.

use std::io::Write;
use std::process::{Command, Stdio};

/// Has the C compiler assert that each expression has its value once `header` is included.
pub(crate) fn against(header: &str, facts: &[&[(&str, usize)]]) {
    let mut source = format!("#include <stddef.h>\n#include <{header}>\n");
    for (expression, value) in facts.concat() {
        if !expression.contains(", _") {
            source += &format!("_Static_assert({expression} == {value}UL, \"{expression}\");\n");
        }
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("cannot run cc");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "<{header}> disagrees, or is missing");
}
