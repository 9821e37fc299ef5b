//! Open MPI and MPICH, on each of their ways to use TCP.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::{Program, Variants, all_reduce_sample, banner, version};
use crate::process::{self, Cores};
use crate::sample::Sample;
use crate::work::Work;

type Environment = &'static [(&'static str, &'static str)];

/// What keeps two ranks of one host off shared memory, and on loopback. Ranks pin themselves.
const OVER_TCP: Environment = &[
    ("UCX_TLS", "tcp,self"),
    ("UCX_NET_DEVICES", "lo"),
    ("FI_PROVIDER", "tcp"),
    ("FI_TCP_IFACE", "lo"),
    ("MPIR_CVAR_NOLOCAL", "1"),
    ("OMPI_MCA_btl", "tcp,self"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
];
const OPEN_MPI: [(&str, Environment); 2] = [
    ("ob1", &[("OMPI_MCA_pml", "ob1")]),
    (
        "UCX",
        &[
            ("OMPI_MCA_pml", "ucx"),
            ("OMPI_MCA_pml_ucx_tls", "any"),
            ("OMPI_MCA_pml_ucx_devices", "any"),
        ],
    ),
];
const MPICH: [(&str, Environment); 2] =
    [("UCX", &[("MPIR_CVAR_CH4_NETMOD", "ucx")]), ("OFI", &[("MPIR_CVAR_CH4_NETMOD", "ofi")])];

#[derive(Debug)]
pub(crate) struct Job {
    mpirun: PathBuf,
    /// Where `all_reduce.c` is compiled to, by the first run that needs it.
    executable: PathBuf,
    is_mpich: bool,
    environment: Environment,
    in_place: bool,
}

pub(super) fn variants(mpirun: &Path, scratch: &Path) -> Variants {
    let banner = banner(mpirun, "--version");
    let is_mpich = banner.contains("HYDRA");
    let (kind, layers) = if is_mpich { ("MPICH", MPICH) } else { ("Open MPI", OPEN_MPI) };
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(mpirun);
    let mut variants = Variants::new();
    for (layer, environment) in layers {
        for (buffers, in_place) in [("in place", true), ("two buffers", false)] {
            let (mpirun, executable) = (mpirun.to_owned(), scratch.join(format!("{hash:x}")));
            let job = Job { mpirun, executable, is_mpich, environment, in_place };
            let name = format!("{kind} {}, {layer}, {buffers}", version(&banner));
            variants.push((name, Program::Mpi(job)));
        }
    }
    variants
}

impl Job {
    pub(super) fn run(&self, work: Work, duration: Duration, cores: Cores) -> Result<Sample> {
        let Work::AllReduce(bytes) = work else { bail!("MPI cannot do {work:?}") };
        if !self.executable.exists() {
            self.compile(cores).context("cannot compile the MPI program")?;
        }
        let mut command = Command::new(&self.mpirun);
        command.envs(OVER_TCP.iter().chain(self.environment).copied()).stdin(Stdio::null());
        if self.is_mpich {
            command.args(["-hosts", "127.0.0.1", "-iface", "lo"]);
        }
        command.args(["-n", "2"]).arg(&self.executable).arg(duration.as_secs_f64().to_string());
        let numbers = [bytes, self.in_place.into(), cores.0[1], cores.0[0]];
        command.args(numbers.map(|number| number.to_string()));
        let [output] = process::finish([process::spawn(&mut command, &cores.0)?], duration)?;
        all_reduce_sample(&output, bytes)
    }

    fn compile(&self, cores: Cores) -> Result<()> {
        let source = self.executable.with_extension("c");
        fs::write(&source, include_str!("all_reduce.c"))?;
        let mut command = Command::new(self.mpirun.with_file_name("mpicc"));
        // conda's wrappers name a compiler of conda's, which is seldom installed with them.
        command.env("MPICH_CC", "cc").env("OMPI_CC", "cc").stdin(Stdio::null());
        command.arg("-O2").arg(source).arg("-o").arg(&self.executable);
        let libraries = self.mpirun.with_file_name("../lib");
        command.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(libraries);
        process::finish([process::spawn(&mut command, &cores.0)?], Duration::ZERO).map(drop)
    }
}
