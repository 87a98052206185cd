//! The two kinds of processor.

/// Where the state is kept and worked on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The hosts' memory and cores.
    #[default]
    Cpu,
    /// An NVIDIA GPU for each rank. Running needs the feature `cuda`. This has run only in emulation, never on a GPU.
    Gpu,
}

impl std::fmt::Display for Device {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Cpu => "cpu",
            Self::Gpu => "gpu",
        })
    }
}
