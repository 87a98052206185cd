//! The names of the calls.

/// Defines an enum whose variants have names that users read and type.
macro_rules! named_enum {
    ($(#[$meta:meta])* $kind:literal $name:ident { $($(#[$doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
        #[non_exhaustive]
        pub enum $name {
            $(#[doc = concat!("`", $text, "`.")] $(#[$doc])* #[display("{}", $text)] $variant,)*
        }

        impl $name {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that messages and settings use.
            #[inline]
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            /// Ignores case and surrounding spaces. The error lists the valid names.
            fn from_str(text: &str) -> std::result::Result<Self, String> {
                let found = Self::ALL.iter().find(|value| value.name().eq_ignore_ascii_case(text.trim()));
                found.copied().ok_or_else(|| {
                    format!("`{}` is no {}; use one of {}", text.trim(), $kind, [$($text),*].join(", "))
                })
            }
        }
    };
}
pub(crate) use named_enum;

named_enum! {
    /// A kind of call. The in-place, non-blocking and `Vec` forms of a collective count as that collective.
    // Every call copies its `Call` by words, and loading a word that was just stored as a byte stalls the core.
    #[repr(usize)]
    "operation" Operation {
        Barrier = "barrier",
        Broadcast = "broadcast",
        Reduce = "reduce",
        AllReduce = "all_reduce",
        ReduceScatter = "reduce_scatter",
        ReduceScatterV = "reduce_scatter_v",
        Scan = "scan",
        ExclusiveScan = "exclusive_scan",
        Gather = "gather",
        GatherV = "gather_v",
        AllGather = "all_gather",
        AllGatherV = "all_gather_v",
        Scatter = "scatter",
        ScatterV = "scatter_v",
        AllToAll = "all_to_all",
        AllToAllV = "all_to_all_v",
        /// Its path serves all point-to-point calls.
        SendRecv = "send_recv",
        Send = "send",
        Recv = "recv",
        Exchange = "exchange",
        Agree = "agree",
        Alloc = "alloc",
        Window = "window",
        WindowExit = "window_exit",
        Split = "split",
        Shrink = "shrink",
        Start = "start",
        ReduceLocal = "reduce_local",
        /// Setting a communicator up for device buffers.
        Connect = "connect",
        /// Waiting for a GPU's stream or for a non-blocking call.
        Wait = "wait",
        /// A halo update or its adjoint, in counters and timelines. Its errors name it an exchange.
        Halo = "halo",
        /// A reshard or its adjoint, likewise.
        Reshard = "reshard",
    }
}

impl Operation {
    /// The operations that path rules and tuning tables can name.
    pub const WITH_PATHS: &[Self] = Self::ALL.split_at(Self::SendRecv as usize + 1).0;

    /// The operation whose path this one takes.
    pub(crate) fn path_of(self) -> Self {
        if matches!(self, Self::Send | Self::Recv | Self::Exchange) { Self::SendRecv } else { self }
    }

    /// Whether ranks may rightly know different sizes for one call.
    pub(crate) fn has_private_size(self) -> bool {
        matches!(self, Self::GatherV | Self::ScatterV | Self::AllToAllV | Self::SendRecv)
    }
}
