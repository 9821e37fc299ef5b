//! The files that the kernel would show for the device, written into a temporary folder.
//!
//! The folder is named for its contents, so all the processes of a user that have the same planes
//! share one, and none need clean up.

use std::fmt::Display;
use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Once, OnceLock};

use crate::log::tell_user;
use crate::objects::attributes::{PKEY, device_attr, port_attr};
use crate::objects::codes::gid_of;
use crate::objects::device::{Device, NAME, PORT};

#[derive(Hash)]
enum Entry {
    File(String),
    Link(String),
}

/// Paths from the root, and what is there.
#[derive(Default, Hash)]
struct Tree(Vec<(String, Entry)>);

impl Tree {
    fn file(&mut self, folder: &str, name: impl Display, line: impl Display) {
        self.0.push((format!("{folder}/{name}"), Entry::File(format!("{line}\n"))));
    }

    fn link(&mut self, folder: &str, name: &str, target: impl Display) {
        self.0.push((format!("{folder}/{name}"), Entry::Link(target.to_string())));
    }

    fn of(device: &Device) -> Self {
        let mut tree = Self::default();
        let card = tree.add_card(device);
        for class in ["infiniband", "infiniband_verbs"] {
            let folder = format!("{card}/{class}/{NAME}");
            tree.link(&format!("sys/class/{class}"), NAME, format_args!("../../../{folder}"));
            tree.link(&folder, "device", "../..");
        }
        tree.file("sys/class/infiniband_verbs", "abi_version", 6);
        tree.file(&format!("{card}/infiniband_verbs/{NAME}"), "ibdev", NAME);
        tree.add_adapter(&format!("{card}/infiniband/{NAME}"), device);
        tree.add_port(&format!("{card}/infiniband/{NAME}/ports/{PORT}"), device);
        // Programs check that the node is a character device, and never open it.
        tree.link("dev/infiniband", NAME, "/dev/null");
        tree
    }

    /// Adds what would be the PCI device, and gives its folder. It has the bus address and the
    /// locality of the first plane's NIC, but not its maker's ids, which would call up a driver.
    fn add_card(&mut self, device: &Device) -> String {
        let interfaces = device.config.planes.iter().filter_map(|plane| plane.interface.as_deref());
        let nic = interfaces.clone().next().map(|name| format!("/sys/class/net/{name}/device"));
        let nic = nic.and_then(|link| fs::canonicalize(link).ok());
        let address = nic.as_deref().and_then(Path::file_name).and_then(|name| name.to_str());
        let card = format!("sys/devices/{}", address.unwrap_or("metaroce"));
        let of_nic = |name| fs::read_to_string(nic.as_ref()?.join(name)).ok();
        self.file(&card, "numa_node", of_nic("numa_node").as_deref().unwrap_or("-1").trim());
        for name in ["local_cpus", "local_cpulist"] {
            of_nic(name).inspect(|line| self.file(&card, name, line.trim()));
        }
        self.file(&card, "vendor", "0x0000");
        self.file(&card, "device", "0x0000");
        for name in interfaces {
            self.link(&format!("{card}/net"), name, format_args!("/sys/class/net/{name}"));
        }
        card
    }

    fn add_adapter(&mut self, folder: &str, device: &Device) {
        let attr = device_attr(device);
        let guid = in_groups(&attr.node_guid.to_ne_bytes());
        self.file(folder, "node_guid", &guid);
        self.file(folder, "sys_image_guid", &guid);
        self.file(folder, "node_type", "1: CA");
        self.file(folder, "node_desc", NAME);
        self.file(folder, "fw_ver", env!("CARGO_PKG_VERSION"));
        self.file(folder, "hw_rev", format_args!("{:#x}", attr.hw_ver));
        self.file(folder, "hca_type", "metaroce");
        self.file(folder, "board_id", "metaroce");
    }

    fn add_port(&mut self, folder: &str, device: &Device) {
        let attr = port_attr(device, true);
        self.file(folder, "state", "4: ACTIVE");
        self.file(folder, "phys_state", "5: LinkUp");
        self.file(folder, "rate", "100 Gb/sec (4X EDR)");
        self.file(folder, "link_layer", "Ethernet");
        self.file(folder, "cap_mask", format_args!("{:#010x}", attr.port_cap_flags));
        self.file(folder, "lid", format_args!("{:#x}", attr.lid));
        self.file(folder, "lid_mask_count", attr.lmc);
        self.file(folder, "sm_lid", format_args!("{:#x}", attr.sm_lid));
        self.file(folder, "sm_sl", attr.sm_sl);
        self.file(folder, "pkeys/0", format_args!("{PKEY:#x}"));
        for (index, plane) in device.config.planes.iter().enumerate() {
            self.file(folder, format_args!("gids/{index}"), in_groups(&gid_of(plane.addr)));
            self.file(folder, format_args!("gid_attrs/types/{index}"), "RoCE v2");
            let interface = plane.interface.as_deref().unwrap_or_default();
            self.file(folder, format_args!("gid_attrs/ndevs/{index}"), interface);
        }
    }

    /// Adds what the shared folder lacks, and gives that folder.
    fn write(&self) -> io::Result<PathBuf> {
        let (user, mut hasher) = (nix::unistd::geteuid().as_raw(), DefaultHasher::new());
        self.hash(&mut hasher);
        let name = |attempt| format!("metaroce-sys-{user}-{:016x}-{attempt}", hasher.finish());
        let temporary = std::path::absolute(std::env::temp_dir())?;
        // A name may be someone else's: in user namespaces, many users have the same number.
        for root in (0..64).map(|attempt| temporary.join(name(attempt))) {
            make_folder(&root)?;
            let found = fs::symlink_metadata(&root)?;
            if found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0 {
                self.0.iter().try_for_each(|(path, entry)| entry.write(&root.join(path)))?;
                return Ok(root);
            }
        }
        Err(io::Error::other("other users have all the names"))
    }
}

impl Entry {
    fn write(&self, path: &Path) -> io::Result<()> {
        if fs::symlink_metadata(path).is_ok() {
            return Ok(());
        }
        path.parent().map_or(Ok(()), make_folder)?;
        // Another process may be reading, so it is written under another name and then renamed.
        let draft = path.with_file_name(format!(".{:x}", getrandom::u64().unwrap_or_default()));
        match self {
            Self::Link(target) => symlink(target, &draft)?,
            Self::File(text) => {
                fs::write(&draft, text)?;
                fs::set_permissions(&draft, Permissions::from_mode(0o444))?;
            }
        }
        fs::rename(draft, path)
    }
}

/// Makes a folder and its parents, which stay readable after the program drops its privileges.
fn make_folder(path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path).is_ok() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), make_folder)?;
    match fs::DirBuilder::new().mode(0o755).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755))),
    }
}

/// As the kernel prints GIDs and GUIDs.
fn in_groups(bytes: &[u8]) -> String {
    let groups =
        bytes.as_chunks().0.iter().map(|&pair| format!("{:04x}", u16::from_be_bytes(pair)));
    groups.collect::<Vec<_>>().join(":")
}

/// The folder that stands for `/` in the device's paths. Each call tries to write it until one has.
pub(super) fn root() -> Option<&'static Path> {
    static ROOT: OnceLock<PathBuf> = OnceLock::new();
    static COMPLAINT: Once = Once::new();
    if let Some(root) = ROOT.get() {
        return Some(root);
    }
    let complain = |error: &_| {
        COMPLAINT.call_once(|| {
            tell_user(format_args!("cannot write the device's files to TMPDIR: {error}"))
        })
    };
    let root = Tree::of(Device::get().ok()?).write().inspect_err(complain).ok()?;
    Some(ROOT.get_or_init(|| root))
}
