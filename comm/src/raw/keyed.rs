//! Keys, by which a program tells calls of one shape apart.

use std::fmt::Debug;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::Communicator;
use crate::base::{Key, digest};

/// A communicator whose calls have a key. It comes from [`Communicator::keyed`].
#[derive(derive_more::Deref, Debug)]
pub struct Keyed<'a>(#[deref] Communicator, PhantomData<&'a Communicator>);

impl Communicator {
    /// Gives `key` to the collectives and messages that are called or started through the result. Calls that meet must
    /// have keys that print the same, or none at all; otherwise they get a [mismatch](crate::Error::Mismatch).
    ///
    /// This catches calls of one shape in an order that differs between ranks. It needs no communication of its own.
    /// A further key is added to this one. New communicators and grids do not inherit it.
    ///
    /// ```
    /// allhands::spawn(2, |comm| {
    ///     let name = ["bias", "weight"][comm.rank()];
    ///     let error = comm.keyed(name).all_reduce_one(1.0, allhands::Op::Sum).unwrap_err();
    ///     assert!(error.to_string().ends_with(r#"gives the key "weight", but rank 0 gives the key "bias""#));
    /// })?;
    /// # Ok::<(), allhands::Error>(())
    /// ```
    #[must_use = "only calls through the result have the key"]
    pub fn keyed(&self, key: impl Debug) -> Keyed<'_> {
        let text = self.key().map_or_else(|| format!("{key:?}"), |outer| format!("{}, {key:?}", outer.text));
        Keyed(self.with_key(Arc::new(Key { digest: digest(text.as_bytes()), text })), PhantomData)
    }
}
