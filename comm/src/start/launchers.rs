//! Recognising other launchers by the variables that they set.

use allhands_transports::processes::parent_identity;

use crate::base::digest;

pub(super) const OPEN_MPI: &str = "Open MPI's mpirun";

/// What a launcher other than `allhands run` says about the job.
#[derive(Debug, PartialEq, Eq)]
pub struct Foreign {
    /// What messages call it.
    pub name: &'static str,
    /// This process's.
    pub rank: usize,
    /// Unknown if only the MPI library can tell.
    pub size: Option<usize>,
    /// If all ranks are on this host, a number that is the same on all of them and different in other jobs.
    pub local_job: Option<u64>,
}

impl Foreign {
    /// The launcher that started this process, if any.
    pub fn detect() -> Option<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// mpirun inside a Slurm job leaves Slurm's variables set, so those come last.
    fn from_variables(get: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name: &str| get(name)?.trim().parse::<usize>().ok();
        let identity = |names: &[&str]| {
            let values: Vec<String> = names.iter().filter_map(|name| get(name)).collect();
            (!values.is_empty()).then(|| values.join("\n"))
        };
        let launcher = |name, rank, size: Option<usize>, local_size, job: Option<String>| {
            let local_job = job.filter(|_| size.is_some() && local_size == size).map(|job| digest(job.as_bytes()));
            Some(Self { name, rank, size, local_job })
        };
        if let Some(rank) = number("OMPI_COMM_WORLD_RANK") {
            // Version 4's namespace is a short hash, so the daemon's address and the job's random key go in too.
            let job = identity(&["PMIX_NAMESPACE", "PMIX_SERVER_URI2", "OMPI_MCA_orte_precondition_transports"]);
            let sizes = (number("OMPI_COMM_WORLD_SIZE"), number("OMPI_COMM_WORLD_LOCAL_SIZE"));
            return launcher(OPEN_MPI, rank, sizes.0, sizes.1, job);
        }
        let pmi_rank = number("PMI_RANK").or(number("PMI_ID"));
        if let (Some(rank), Some(local_size)) = (pmi_rank, number("MPI_LOCALNRANKS")) {
            // Hydra has no job id, but each job has its own proxy on each host.
            let proxy = number("PMI_FD").and_then(|descriptor| parent_identity(descriptor.try_into().ok()?));
            let job = proxy.map(|pid| format!("{pid} {:?}", std::fs::read_link("/proc/self/ns/pid").ok()));
            return launcher(
                "Hydra (the mpiexec of MPICH or Intel MPI)",
                rank,
                number("PMI_SIZE"),
                Some(local_size),
                job,
            );
        }
        // The shell of an allocation has a rank but no step, or one of the numbers at the top that name special steps.
        let step = number("SLURM_STEP_ID").filter(|&step| step < 0xffff_fff0);
        if let (Some(_), Some(rank), Some(size)) = (step, number("SLURM_PROCID"), number("SLURM_STEP_NUM_TASKS")) {
            let local_size = (number("SLURM_STEP_NUM_NODES") == Some(1)).then_some(size);
            let job = identity(&["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"]);
            return launcher("srun", rank, Some(size), local_size, job);
        }
        launcher("a PMI launcher", pmi_rank.or(number("PMIX_RANK"))?, number("PMI_SIZE"), None, None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &str) -> Option<Foreign> {
        let pairs: Vec<_> = variables.split_whitespace().filter_map(|pair| pair.split_once('=')).collect();
        Foreign::from_variables(|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
    }

    const STEP: &str = "SLURM_JOB_ID=7 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1";

    #[test]
    fn the_shell_of_an_allocation_is_no_rank() {
        assert_eq!(detect("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4"), None);
        assert_eq!(detect(&format!("{STEP} SLURM_STEP_ID=4294967290")), None);
    }

    #[test]
    fn steps_of_one_job_are_told_apart() {
        let [first, second] = [0, 1].map(|step| detect(&format!("{STEP} SLURM_STEP_ID={step}")).unwrap());
        assert_eq!((first.name, first.rank, first.size), ("srun", 1, Some(4)));
        assert!(first.local_job.is_some() && first.local_job != second.local_job);
    }

    #[test]
    fn mpirun_wins_over_slurm_and_knows_whether_all_are_local() {
        let mpirun = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=x";
        let found = detect(&format!("{STEP} SLURM_STEP_ID=0 {mpirun}")).unwrap();
        assert_eq!((found.rank, found.size, found.local_job), (5, Some(8), None));
    }

    #[test]
    fn an_unknown_launcher_is_still_a_launcher() {
        assert_eq!(detect("PMIX_RANK=3").map(|found| (found.rank, found.size)), Some((3, None)));
    }
}
