//! The manual, so that its examples run as tests.

#![cfg(doctest)]

macro_rules! pages {
    ($($(#[$condition:meta])* $name:ident = $path:literal,)*) => {
        $($(#[$condition])* #[doc = include_str!($path)] mod $name {})*
    };
}

pages! {
    readme = "../README.md",
    adjoints = "../docs/adjoints.md",
    #[cfg(feature = "mpi")]
    clusters = "../docs/clusters.md",
    collectives = "../docs/collectives.md",
    configuration = "../docs/configuration.md",
    diagnosing = "../docs/diagnosing.md",
    exact_sums = "../docs/exact-sums.md",
    #[cfg(feature = "nccl")]
    gpu = "../docs/gpu.md",
    grids = "../docs/grids.md",
    raw_api = "../docs/raw-api.md",
    simulator = "../docs/simulator.md",
    #[cfg(target_os = "linux")]
    testing = "../docs/testing.md",
}
