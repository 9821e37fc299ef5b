//! `metaroce run`: becomes a program that has our library in place of libibverbs and librdmacm.

use std::env;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::num::NonZeroU16;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use metaroce_verbs::{Keys, Profiles, parse_planes};
use nix::sys::statvfs::{FsFlags, Statvfs, statvfs};

use crate::library;
use crate::outcome::{Failure, Outcome};

/// The names that programs look for. The first is the library's soname.
const NAMES: [&str; 4] = ["libibverbs.so.1", "libibverbs.so", "librdmacm.so.1", "librdmacm.so"];
/// The mode of all that is made for the program.
const READABLE: u32 = 0o755;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Local addresses or interfaces, one for each plane [default: 127.0.0.1].
    #[arg(long, value_name = "LIST", env = "METAROCE_PLANES")]
    planes: Option<String>,
    /// A TOML file of profiles.
    #[arg(long, value_name = "FILE", env = "METAROCE_PROFILES")]
    profiles: Option<OsString>,
    /// The UDP port of the protocol, which must be the peers' too [default: 2766].
    #[arg(long, value_name = "PORT", env = "METAROCE_UDP_PORT")]
    udp_port: Option<NonZeroU16>,
    /// The library [default: libmetaroce_capi.so beside this program, or in ../lib/metaroce].
    #[arg(long, value_name = "FILE", env = "METAROCE_LIBRARY")]
    library: Option<PathBuf>,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub(crate) fn run(args: &Args) -> Outcome {
    let program = &args.command[0];
    let mut command = Command::new(program);
    // The settings are checked here, since the program could only say that it found no device.
    if let Some(planes) = args.planes.as_ref().filter(|list| !list.is_empty()) {
        parse_planes(planes).map_err(Failure::usage)?;
        command.env("METAROCE_PLANES", planes);
    }
    if let Some(path) = args.profiles.as_ref().filter(|path| !path.is_empty()) {
        Profiles::load(path).map_err(Failure::usage)?;
        command.env("METAROCE_PROFILES", std::path::absolute(path).map_err(Failure::usage)?);
    }
    for name in ["METAROCE_KEY_FILE", "METAROCE_KEYLOG"] {
        if let Some(path) = env::var_os(name).filter(|path| !path.is_empty()) {
            command.env(name, std::path::absolute(path).map_err(Failure::usage)?);
        }
    }
    Keys::or_from_env(None).map_err(Failure::usage)?;
    command.envs(args.udp_port.map(|port| ("METAROCE_UDP_PORT", port.to_string())));
    let links = links_to(&library::find(args.library.as_deref())?).map_err(|error| {
        Failure::Run(format!("cannot make links in {}: {error}", env::temp_dir().display()))
    })?;
    // The loader needs both variables: a program's RPATH overrides `LD_LIBRARY_PATH`, and `dlopen`
    // by another name gets past `LD_PRELOAD`. `ASAN_OPTIONS` lets a program start that was built
    // with AddressSanitizer, which wants to be loaded before all else.
    for (name, ours) in [
        ("LD_LIBRARY_PATH", links.as_os_str()),
        ("LD_PRELOAD", links.join(NAMES[0]).as_os_str()),
        ("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref()),
    ] {
        let theirs = env::var_os(name).filter(|list| !list.is_empty());
        let list: Vec<_> = [ours.to_owned()].into_iter().chain(theirs).collect();
        command.env(name, list.join(":".as_ref()));
    }
    let error = command.args(&args.command[1..]).exec();
    let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    Err(Failure::Exec(status, format!("cannot run {}: {error}", program.display())))
}

/// A directory, which only this user can change, where each of [`NAMES`] leads to `library`.
/// It outlives the run, since the program's own children may start at any time, and all may read
/// it, since they may have dropped their privileges.
fn links_to(library: &Path) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    let copied = needs_copy(library);
    (library, copied).hash(&mut hasher);
    let links = own_directory()?.join(format!("{:016x}", hasher.finish()));
    // The loader splits its lists at these.
    if links.as_os_str().as_encoded_bytes().iter().any(|byte| b": ".contains(byte)) {
        return Err(io::Error::other("TMPDIR has a colon or a space"));
    }
    fs::create_dir_all(&links)?;
    fs::set_permissions(&links, Permissions::from_mode(READABLE))?;
    let copy = links.join(".library");
    let library = if copied { refresh(library, &copy).map(|()| &*copy)? } else { library };
    for name in NAMES {
        match symlink(library, links.join(name)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(links)
}

/// Whether we could become another user, who could not read `library` but could load a copy.
fn needs_copy(library: &Path) -> bool {
    let others_may = |path: &Path, right| fs::metadata(path).is_ok_and(|it| it.mode() & right != 0);
    let is_public = others_may(library, 0o004)
        && library.ancestors().skip(1).all(|folder| others_may(folder, 0o001));
    let allows_code = |mount: Statvfs| !mount.flags().contains(FsFlags::ST_NOEXEC);
    nix::unistd::geteuid().is_root()
        && !is_public
        && statvfs(&env::temp_dir()).is_ok_and(allows_code)
}

/// Makes `copy` what `library` now is, without disturbing the programs that have loaded it.
fn refresh(library: &Path, copy: &Path) -> io::Result<()> {
    let stamp = |path| fs::metadata(path).and_then(|found| Ok((found.len(), found.modified()?)));
    let current = stamp(library)?;
    if stamp(copy).is_ok_and(|stamp| stamp == current) {
        return Ok(());
    }
    let draft = copy.with_extension(std::process::id().to_string());
    fs::copy(library, &draft)?;
    fs::set_permissions(&draft, Permissions::from_mode(READABLE))?;
    fs::File::open(&draft)?.set_modified(current.1)?;
    fs::rename(draft, copy)
}

fn own_directory() -> io::Result<PathBuf> {
    let user = nix::unistd::geteuid().as_raw();
    // A name may be someone else's: in user namespaces, many users have the same number.
    for attempt in 0..64 {
        let path = std::path::absolute(env::temp_dir().join(format!("metaroce-{user}-{attempt}")))?;
        match DirBuilder::new().mode(READABLE).create(&path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let found = fs::symlink_metadata(&path)?;
        if found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0 {
            fs::set_permissions(&path, Permissions::from_mode(READABLE))?;
            return Ok(path);
        }
    }
    Err(io::Error::other("other users have all the names; set TMPDIR"))
}
