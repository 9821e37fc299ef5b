//! Gives the library the soname and the symbol versions of the libraries that it stands in for.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The releases of rdma-core whose vendors' libraries can be loaded beside this one.
const RELEASES: RangeInclusive<u32> = 25..=99;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(symbol_versions)");
    // Its threads and its fork handler outlive any `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libibverbs.so.1,-z,nodelete");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let drivers: String =
        RELEASES.map(|release| format!(" verbs_register_driver_{release}")).collect();
    fs::write(out.join("drivers.rs"), format!("private! {{ ():{drivers}; }}"))
        .expect("cannot write the list of drivers");
    if !links_with_lld() {
        // Programs still load it, after a warning from the loader.
        return;
    }
    // The nodes are empty: `export!` puts each symbol in its own.
    let verbs = [0, 1].into_iter().chain(5..=18).map(|minor| format!("IBVERBS_1.{minor}"));
    let private = RELEASES.map(|release| format!("IBVERBS_PRIVATE_{release}"));
    let cm = (0..=5).map(|minor| format!("RDMACM_1.{minor}"));
    let nodes = verbs.chain(private).chain(cm).chain(["METAROCE_1.0".to_owned()]);
    let script = out.join("versions.map");
    fs::write(&script, nodes.map(|node| node + " {};\n").collect::<String>())
        .expect("cannot write the version script");
    println!("cargo::rustc-cdylib-link-arg=-Wl,--version-script={}", script.display());
    println!("cargo::rustc-cfg=symbol_versions");
}

/// Whether rustc links with its own lld. GNU ld refuses a version script beside rustc's.
fn links_with_lld() -> bool {
    let has_lld = |libdir: &str| Path::new(libdir).join("../bin/gcc-ld/ld.lld").exists();
    env::var("TARGET").is_ok_and(|target| target == "x86_64-unknown-linux-gnu")
        && Command::new(env::var_os("RUSTC").expect("cargo sets it"))
            .args(["--print", "target-libdir"])
            .output()
            .is_ok_and(|output| has_lld(String::from_utf8_lossy(&output.stdout).trim()))
}
