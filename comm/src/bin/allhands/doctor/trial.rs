//! Starting the job, and trying each transport.

use std::time::Duration;

use allhands::inspect::{Setup, group_ranks, trial_settings};
use allhands::{Builder, Communicator, Error, Result, Transport};

use super::facts::{self, Confinement, Start};
use super::report::{Finding, Report, Status, in_short};
use super::{Trial, exchange};

pub(super) const MPI_EXCHANGE: &str = "over mpi";

struct Examination<'a> {
    report: Report,
    /// The topic of the step that is under way.
    topic: String,
    /// Hears the report that stands if the next step never returns.
    in_case: &'a dyn Fn(&Report),
}

pub(super) fn run(trial: Trial, timeout: Duration, in_case: &dyn Fn(&Report)) -> Report {
    let mut examination = Examination { report: Report::alone(), topic: String::new(), in_case };
    let builder = trial_settings(timeout);
    let outcome = match trial {
        Trial::Usual => examination.usual(&builder),
        Trial::Mpi => examination.over_mpi(builder),
    };
    let Examination { report, topic, .. } = examination;
    let Err(error) = outcome else { return Report { is_shared: true, ..report } };
    let advice = match &error {
        Error::Config(text) if text.contains("differ") => {
            "give all ranks the same program and settings. Open MPI passes a variable to other hosts only with `-x NAME`.".into()
        }
        Error::Config(_) => "correct or unset the setting.".into(),
        _ => facts::after_a_failure(),
    };
    Report { wants_mpi_trial: false, ..report }.with(Finding::failed(&topic, error.to_string()).advising(advice))
}

impl Examination<'_> {
    fn begin(&mut self, topic: &str, step: &str) {
        self.topic = topic.into();
        (self.in_case)(&self.report.awaiting(topic, step));
    }

    fn over_mpi(&mut self, builder: Builder) -> Result<()> {
        self.begin(MPI_EXCHANGE, "starting MPI");
        let comm = builder.transport(Transport::Mpi).paths("*=mpi").init()?;
        self.exchange(&comm, MPI_EXCHANGE, exchange::on_the_host)
    }

    fn exchange(
        &mut self,
        comm: &Communicator,
        topic: &str,
        exchange: fn(&Communicator) -> Result<Option<usize>>,
    ) -> Result<()> {
        self.begin(topic, "exchanging data");
        self.report.findings.push(exchange::judge(comm, topic, exchange(comm)?)?);
        Ok(())
    }

    fn usual(&mut self, builder: &Builder) -> Result<()> {
        self.begin("start-up", "starting the job");
        let comm = &builder.init()?;
        let (setup, start) = (&Setup::of(comm), Start::detect());
        (self.report.size, self.report.hosts, self.report.paths) =
            (Some(comm.size()), setup.hosts.clone(), setup.paths.clone());

        self.begin("exchange", "comparing the ranks");
        let confinements = comm.all_gather_one(Confinement::own())?;
        let mut own = facts::of_this_rank(&start);
        own.extend(setup.tuning_gap.as_ref().map(|gap| {
            Finding::new("settings", Status::Warning, gap).advising("run `allhands tune` on as many ranks and hosts.")
        }));
        own.extend(cma(setup, comm.host_of(comm.rank()), &confinements));
        own.push(cores(comm, setup));
        self.report.findings = gather(comm, &own)?;
        self.compare(setup, &confinements);

        self.exchange(comm, "exchange", exchange::on_the_host)?;
        let shares_a_host = comm.hosts() < comm.size();
        for transport in [Transport::Shm, Transport::Cma, Transport::Mpi] {
            if setup.available.contains(&transport) && (shares_a_host || transport == Transport::Mpi) {
                let topic = format!("over {transport}");
                self.begin(&topic, "making a communicator");
                self.exchange(&comm.with_paths(&format!("*={transport}"))?, &topic, exchange::on_the_host)?;
            }
        }
        #[cfg(feature = "nccl")]
        self.on_gpus(comm)?;
        let has_failed = self.report.findings.iter().any(|finding| finding.status == Status::Failed);
        self.report.wants_mpi_trial =
            cfg!(feature = "mpi") && start.is_foreign && !setup.available.contains(&Transport::Mpi) && !has_failed;
        Ok(())
    }

    /// Warns of what shows only when the ranks are seen together.
    fn compare(&mut self, setup: &Setup, confinements: &[Confinement]) {
        let Report { findings, hosts, .. } = &mut self.report;
        for topic in ["mpi", "nccl library", "cuda driver"] {
            let versions = findings
                .iter()
                .filter(|finding| finding.topic == topic)
                .map(|finding| (0, finding.detail.split(", ").next()));
            let Some(last) = findings.iter().rposition(|finding| finding.topic == topic) else { continue };
            if group_ranks(versions).len() > 1 {
                let warning = Finding::new(topic, Status::Warning, "the ranks do not all have the same version");
                findings.insert(
                    last + 1,
                    warning.advising("give all hosts the same installation or image, and the same LD_LIBRARY_PATH."),
                );
            }
        }
        let machines = group_ranks(hosts.iter().map(|(name, ranks)| (ranks[0], (name, confinements[ranks[0]].kernel))));
        let is_forced = setup.forced == Some(Transport::Mpi);
        if let Some(((name, _), leaders)) = machines.iter().find(|machine| machine.1.len() > 1 && !is_forced) {
            let detail = format!("{} run on {name} but cannot share memory, so they use MPI", in_short(leaders));
            let advice = "run a host's ranks as one user and in one network namespace (`--network=host`).";
            findings.push(Finding::new("shm", Status::Warning, detail).advising(advice));
        }
    }

    #[cfg(feature = "nccl")]
    fn on_gpus(&mut self, comm: &Communicator) -> Result<()> {
        self.begin("gpu", "opening the GPUs");
        let sharing = match allhands::gpu::ranks_sharing(comm) {
            // The findings on the driver say who has none.
            Err(error) if error.is_recoverable() => return Ok(()),
            sharing => comm.all_reduce_one(sharing?, allhands::Op::Max)?,
        };
        allhands::gpu::connect(comm)?;
        let name = allhands::gpu::context(comm)?.name().unwrap_or_default();
        let chosen = allhands::gpu::path(comm, allhands::Operation::AllToAll, 0)
            .map_or(Transport::Pinned, |path| path.transport);
        let detail = format!(
            "{name}, with up to {} on each; device buffers go over {chosen}",
            super::report::plural(sharing, "rank")
        );
        self.report.findings.extend(gather(comm, &[Finding::ok("gpu", detail)])?);
        for transport in [Transport::Nccl, Transport::Ipc, Transport::Pinned] {
            let topic = format!("over {transport}");
            self.begin(&topic, "connecting the GPUs");
            let absent = |reason: &str| Finding::new(&topic, Status::Absent, reason);
            let finding = match transport {
                Transport::Nccl if sharing > 1 && chosen != transport => {
                    absent("ranks share a GPU, which NCCL refuses")
                        .advising("start no more ranks on a host than it has GPUs.")
                }
                Transport::Ipc if comm.hosts() > 1 => absent("it serves jobs on one host"),
                _ => match comm.with_paths(&format!("*={transport}")) {
                    Ok(comm) => {
                        self.exchange(&comm, &topic, super::gpu::exchange)?;
                        continue;
                    }
                    Err(Error::InvalidArgument { detail, .. }) => {
                        let reason = detail.split_once(", but ").map_or(&*detail, |parts| parts.1);
                        Finding::new(&topic, Status::Warning, reason).advising(match transport {
                            Transport::Nccl => "give all ranks one version of NCCL. NCCL_DEBUG=INFO shows what it tries, and NCCL_SOCKET_IFNAME picks its network.",
                            _ => "let each rank see its peers' GPUs (CUDA_VISIBLE_DEVICES, Slurm's --gpu-bind), from one container.",
                        })
                    }
                    Err(error) => return Err(error),
                },
            };
            self.report.findings.push(finding);
        }
        Ok(())
    }
}

/// All ranks' findings, with equal ones joined. It is collective.
fn gather(comm: &Communicator, own: &[Finding]) -> Result<Vec<Finding>> {
    let own = serde_json::json!(own).to_string();
    let damaged = |_| vec![Finding::failed("exchange", "its findings arrived damaged")];
    let decode = |bytes: &Vec<u8>| serde_json::from_slice(bytes).unwrap_or_else(damaged);
    Ok(Finding::merge(comm.all_gather_vecs(own.as_bytes())?.iter().map(decode).collect()))
}

/// Why this rank's `host` does without CMA, if it does.
fn cma(setup: &Setup, host: usize, confinements: &[Confinement]) -> Option<Finding> {
    let host: Vec<Confinement> = setup.hosts[host].1.iter().map(|&rank| confinements[rank]).collect();
    let reason = setup.cma_obstacle.as_ref()?;
    if setup.forced.is_some() {
        return Some(Finding::new("cma", Status::Absent, "ALLHANDS_TRANSPORT switches it off"));
    }
    facts::cma_obstacle(&host).or_else(|| {
        let advice =
            "check for a security module or a sandbox, and that the program is not setuid. allhands does without CMA.";
        Some(Finding::new("cma", Status::Warning, reason).advising(advice))
    })
}

fn cores(comm: &Communicator, setup: &Setup) -> Finding {
    match setup.is_oversubscribed {
        true => {
            Finding::new("cores", Status::Warning, "some ranks have less than a core each, so every call is slower")
                .advising("start fewer ranks on a host, or check the launcher's binding and the container's CPUs.")
        }
        false => Finding::ok("cores", format!("{} for each rank", comm.cores())),
    }
}
