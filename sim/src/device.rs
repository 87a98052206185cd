//! The two kinds of processor.

/// Where the state is kept and worked on.
#[derive(derive_more::Display, Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[display(rename_all = "lowercase")]
pub enum Device {
    /// The hosts' memory and cores.
    #[default]
    Cpu,
    /// An NVIDIA GPU for each rank. Running needs the feature `cuda`. This has run only in emulation, never on a GPU.
    Gpu,
}
