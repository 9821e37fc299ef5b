//! What launchers tell a process about its place in a job.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::options::variable;
use crate::{Error, Result};

/// The most ranks in a job.
pub const MAX_RANKS: usize = 4096;

/// The same as torchrun's, so that a firewall that is open for it is open for us.
const DEFAULT_PORT: u16 = 29500;

const OPEN_MPI_RANK: &str = "OMPI_COMM_WORLD_RANK";
const PMI_RANK: &str = "PMI_RANK";
const SLURM_RANK: &str = "SLURM_PROCID";

/// Where a job's name may be, innermost launcher first.
const JOB_NAMES: [&str; 9] = [
    "METAROCE_JOB_ID",
    "TORCHELASTIC_RUN_ID",
    "OMPI_MCA_ess_base_jobid",
    "OMPI_MCA_orte_ess_jobid",
    "PMIX_NAMESPACE",
    "PMI_JOBID",
    "PMI_KVSNAME",
    "SLURM_JOB_ID",
    "SLURM_JOBID",
];

/// The variables of one launcher. Of several, the first that is set counts.
struct Launcher {
    rank: &'static str,
    size: &'static [&'static str],
    /// The ranks on this host.
    local_size: &'static [&'static str],
}

/// Innermost first: Slurm may start mpirun, and either may start torchrun.
const LAUNCHERS: [Launcher; 4] = [
    Launcher { rank: "RANK", size: &["WORLD_SIZE"], local_size: &["LOCAL_WORLD_SIZE"] },
    Launcher {
        rank: OPEN_MPI_RANK,
        size: &["OMPI_COMM_WORLD_SIZE"],
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
    },
    Launcher { rank: PMI_RANK, size: &["PMI_SIZE"], local_size: &["MPI_LOCALNRANKS"] },
    Launcher { rank: SLURM_RANK, size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"], local_size: &[] },
];

/// A process's place in a job, and where the ranks meet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// This rank, from zero.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// The name or address of the host of rank 0.
    pub host: String,
    /// The TCP port on which rank 0 listens during the set-up.
    pub port: u16,
    /// The job's name. Rank 0 refuses a rank that has another.
    pub job: Option<String>,
}

impl Launch {
    /// Rank `rank` of `size`, where rank 0 listens on `host` and `port`.
    pub fn new(rank: usize, size: usize, host: impl Into<String>, port: u16) -> Self {
        Self { rank, size, host: host.into(), port, job: None }
    }

    /// Reads the variables of torchrun, Open MPI, MPICH or Slurm; none if no launcher set any.
    ///
    /// Ranks meet at `MASTER_ADDR` and `MASTER_PORT`. Where torchrun says that its own store
    /// listens there, they take the next port. `METAROCE_MASTER_PORT` overrides both. The job's name
    /// is `METAROCE_JOB_ID`, or else the launcher's.
    pub fn from_env() -> Result<Option<Self>> {
        Self::read(&Variables(variable))
    }

    fn read(variables: &Variables<impl Fn(&str) -> Option<String>>) -> Result<Option<Self>> {
        let Some(launcher) = LAUNCHERS.iter().find(|launcher| variables.has(launcher.rank)) else {
            return match variables.has("WORLD_SIZE") {
                true => Err(unset("WORLD_SIZE", "RANK")),
                false => Ok(None),
            };
        };
        let size = variables.number(launcher.size, 1..=MAX_RANKS)?;
        let size = size.ok_or_else(|| unset(launcher.rank, launcher.size[0]))?;
        let rank = variables.number(&[launcher.rank], 0..=size - 1)?.unwrap_or_default();
        let one_host =
            size == 1 || variables.number(launcher.local_size, 0..=usize::MAX)? == Some(size);
        if launcher.rank == SLURM_RANK && rank == 0 && size > 1 && variables.is_batch_script() {
            return Err(Error::Usage(format!(
                "Slurm has allotted {size} tasks, but sbatch has started only this one: start the program with srun, or unset {SLURM_RANK} to run it alone"
            )));
        }

        // Inside an allocation, mpirun starts its helpers on the other nodes as a step of their own.
        let is_own_step = match launcher.rank {
            OPEN_MPI_RANK => false,
            PMI_RANK => variables.0("SLURM_STEP_NUM_TASKS") == Some(size.to_string()),
            _ => true,
        };
        let mut lists = ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"];
        lists.rotate_left(usize::from(!is_own_step));
        let nodes = || variables.first(&lists);
        let host = (variables.first(&["MASTER_ADDR"]).map(|(_, host)| host))
            .or_else(|| one_host.then(|| "127.0.0.1".to_owned()))
            .or_else(|| nodes().map(|(_, list)| first_node(&list)))
            .ok_or_else(|| {
                Error::Usage("MASTER_ADDR is not set; set it to the host of rank 0".to_owned())
            })?;
        Ok(Some(Self { rank, size, host, port: variables.port()?, job: variables.job(launcher) }))
    }
}

fn unset(set: &str, missing: &str) -> Error {
    Error::Usage(format!("{set} is set, but {missing} is not"))
}

/// The first host of a Slurm list such as `rack[1-2]-node[07,09],spare`.
fn first_node(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
    loop {
        let (text, tail) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        name += text;
        let Some((set, tail)) = tail.strip_prefix('[').and_then(|set| set.split_once(']')) else {
            return name;
        };
        name.extend(set.split(['-', ',']).next());
        rest = tail;
    }
}

struct Variables<F>(F);

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    fn has(&self, name: &str) -> bool {
        self.0(name).is_some()
    }

    fn first<'a>(&self, names: &[&'a str]) -> Option<(&'a str, String)> {
        names.iter().find_map(|&name| Some((name, self.0(name)?)))
    }

    fn number<T>(&self, names: &[&str], range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: FromStr + PartialOrd + Display,
    {
        let Some((name, text)) = self.first(names) else { return Ok(None) };
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.map(Some).ok_or_else(|| {
            let (least, most) = (range.start(), range.end());
            Error::Usage(format!("{name} is {text:?}, but must be a number from {least} to {most}"))
        })
    }

    fn is_batch_script(&self) -> bool {
        let steps =
            ["SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"];
        self.first(&["SLURM_JOB_ID", "SLURM_JOBID"]).is_some() && self.first(&steps).is_none()
    }

    fn job(&self, launcher: &Launcher) -> Option<String> {
        let mut names =
            JOB_NAMES.iter().filter_map(|&variable| Some((variable, self.0(variable)?)));
        // torchrun calls a job "none" unless it is given a name.
        let (variable, name) =
            names.find(|found| *found != ("TORCHELASTIC_RUN_ID", "none".to_owned()))?;
        // Each step of a Slurm allocation is a job of its own, unless the steps only start another
        // launcher.
        let by_srun = variable.starts_with("SLURM") && launcher.rank == SLURM_RANK;
        Some(
            self.0("SLURM_STEP_ID")
                .filter(|_| by_srun)
                .map_or(name.clone(), |step| format!("{name}.{step}")),
        )
    }

    fn port(&self) -> Result<u16> {
        if let Some(port) = self.number(&["METAROCE_MASTER_PORT"], 1..=u16::MAX)? {
            return Ok(port);
        }
        let port = self.number(&["MASTER_PORT"], 1..=u16::MAX)?.unwrap_or(DEFAULT_PORT);
        let store = self.0("TORCHELASTIC_USE_AGENT_STORE");
        let taken = store.is_some_and(|store| store.eq_ignore_ascii_case("true"));
        Ok(if taken { port.checked_add(1).unwrap_or(port - 1) } else { port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The launch that `settings` give, or the error.
    fn read(settings: &str) -> String {
        let pairs = || settings.split(' ').filter_map(|setting| setting.split_once('='));
        let variables = |name: &str| Some(pairs().find(|pair| pair.0 == name)?.1.to_owned());
        match Launch::read(&Variables(variables)) {
            Ok(Some(Launch { rank, size, host, port, job })) => {
                format!("{rank}/{size} {host}:{port} {}", job.unwrap_or_default()).trim().to_owned()
            }
            Ok(None) => "none".to_owned(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn each_launcher_is_understood() {
        let torch = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=7000";
        let store = format!("{torch} TORCHELASTIC_USE_AGENT_STORE=True");
        let slurm = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_JOB_NODELIST=r[1-2]n[07,09],spare";
        let mpi = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3";
        for (settings, launch) in [
            ("MASTER_ADDR=head", "none"),
            (torch, "1/4 head:7000"),
            (&store, "1/4 head:7001"),
            (&format!("{store} METAROCE_MASTER_PORT=9"), "1/4 head:9"),
            (slurm, "5/8 r1n07:29500"),
            (&format!("{slurm} SLURM_STEP_NUM_TASKS=6 SLURM_STEP_NODELIST=a,b"), "5/6 a:29500"),
            (&format!("{slurm} {mpi}"), "2/3 127.0.0.1:29500"),
            ("PMI_RANK=0 PMI_SIZE=2 MASTER_ADDR=head", "0/2 head:29500"),
        ] {
            assert_eq!(read(settings), launch, "{settings}");
        }
    }

    #[test]
    fn a_job_has_the_name_that_its_innermost_launcher_gives() {
        let torch = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=a SLURM_JOB_ID=77 SLURM_STEP_ID=3";
        let srun = "SLURM_PROCID=1 SLURM_NTASKS=2 MASTER_ADDR=a SLURM_JOB_ID=77 SLURM_STEP_ID=3";
        for (settings, name) in [
            (srun.to_owned(), "77.3"),
            (format!("{srun} METAROCE_JOB_ID=mine"), "mine"),
            (format!("{torch} TORCHELASTIC_RUN_ID=none"), "77"),
            (format!("{torch} TORCHELASTIC_RUN_ID=run"), "run"),
            (format!("{torch} PMIX_NAMESPACE=prterun-a-9@1"), "prterun-a-9@1"),
            (format!("{torch} PMI_JOBID=5"), "5"),
        ] {
            assert_eq!(read(&settings), format!("1/2 a:29500 {name}"));
        }
    }

    #[test]
    fn mpirun_inside_sbatch_meets_at_the_first_node_of_the_allocation() {
        let batch = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n[1-3] SLURM_NTASKS=6 SLURM_PROCID=0";
        let helpers = "SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[2-3] SLURM_STEP_NUM_TASKS=2";
        for mpi in ["OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_RANK", "PMI_SIZE=6 PMI_RANK"] {
            assert_eq!(read(&format!("{batch} {mpi}=0")), "0/6 n1:29500 7");
            assert_eq!(read(&format!("{batch} {helpers} {mpi}=5")), "5/6 n1:29500 7");
        }
    }

    #[test]
    fn sbatch_without_srun_is_explained_at_once() {
        let batch = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n[1-3] SLURM_PROCID=0";
        assert!(read(&format!("{batch} SLURM_NTASKS=6")).contains("start the program with srun"));
        assert_eq!(read(&format!("{batch} SLURM_NTASKS=1")), "0/1 127.0.0.1:29500 7");
        assert_eq!(read(&format!("{batch} SLURM_NTASKS=6 SLURM_STEP_ID=0")), "0/6 n1:29500 7.0");
    }

    #[test]
    fn a_missing_or_bad_variable_is_named() {
        for (settings, error) in [
            ("RANK=0", "RANK is set, but WORLD_SIZE is not"),
            ("WORLD_SIZE=2", "WORLD_SIZE is set, but RANK is not"),
            ("RANK=2 WORLD_SIZE=2", r#"RANK is "2", but must be a number from 0 to 1"#),
            ("PMI_RANK=0 PMI_SIZE=0", r#"PMI_SIZE is "0", but must be a number from 1 to 4096"#),
            ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set; set it to the host of rank 0"),
            (
                "RANK=0 WORLD_SIZE=1 MASTER_PORT=http",
                r#"MASTER_PORT is "http", but must be a number from 1 to 65535"#,
            ),
        ] {
            assert_eq!(read(settings), error);
        }
    }
}
