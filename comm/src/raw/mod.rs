//! The API under the typed one, for fronts in other languages, where a buffer's type is known only at run time.
//!
//! It has the same checks and the same speed, and its calls meet typed ones on other ranks.
//!
//! ```
//! use allhands::Op;
//! use allhands::raw::{self, Collective, DataType, Input, Output, Reducer};
//!
//! allhands::spawn(2, |comm| {
//!     let (send, mut recv) = (20u32.to_ne_bytes(), [0; 4]);
//!     let sum = Collective::AllReduce(Reducer::new(Op::Sum, DataType::U32));
//!     let (input, output) = (Input::new(DataType::U32, &send), Output::new(DataType::U32, &mut recv));
//!     raw::collective(&comm, sum, input, output.unwrap()).unwrap();
//!     assert_eq!(u32::from_ne_bytes(recv), 40);
//! })?;
//! # Ok::<(), allhands::Error>(())
//! ```
//!
//! | A front needs | It uses |
//! |---|---|
//! | Buffers | [`Input`] and [`Output`] of a [`DataType`], in host memory or from `gpu::DevicePointer` |
//! | Collectives | [`collective`], with a [`Layout`] for counts and displacements and a [`Reducer`] |
//! | Messages | [`Message::send_raw`](crate::Message::send_raw) and `recv_raw` in an [`exchange`](crate::Communicator::exchange); [`recv_at_most`], [`recv_any`] |
//! | Non-blocking calls | any of these in [`start`](crate::Communicator::start) or [`start_exchange`](crate::Communicator::start_exchange) |
//! | Its own file and line in errors | [`with_call_site`] |
//! | Ctrl-C, or progress for another library | [`Builder::wait_hook`](crate::Builder::wait_hook) |
//! | Ranks that something else has started | a [`Rendezvous`] for `Builder::init_with`, or a network for `Builder::init_over` |
//!
//! The calls that have no element type, such as `barrier` and `split`, are the communicator's own methods.

mod agree;
mod collective;
pub(crate) mod keyed;
mod layout;
mod messages;
mod observe;
mod split;

/// The interface of a network for `Builder::init_over`. Unlike the rest of this crate, it may change in any release.
pub use allhands_transports as transports;
pub use collective::{Collective, collective, reduce_local};
pub use layout::Layout;
pub use messages::{recv_any, recv_at_most};

pub use crate::base::{DataType, ForeignSite, Input, Output, RawBuffer, with_call_site};
pub use crate::links::Rendezvous;
pub use crate::reduction::Reducer;
