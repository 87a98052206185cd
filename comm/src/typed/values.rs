//! Collectives on any serde value.

mod encoding;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::unjoin;
use crate::call::{Counts, Signature};
use crate::raw::DataType;
use crate::{Communicator, Result};

fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<Vec<u8>, String> {
    encoding::encode(value).map_err(|error| format!("the value cannot be serialised: {error}"))
}

fn signature<T>() -> Signature<'static> {
    let data_type = DataType::opaque(std::any::type_name::<T>(), 0);
    Signature::new(data_type, Counts::Same(0)).with_form("of a serialised value")
}

impl Communicator {
    /// Returns the root's `value` on every rank. The other ranks' `value` is ignored.
    ///
    /// If an untagged enum would be read as an earlier variant that serialises differently, all ranks get an error.
    /// So they do for a 128-bit integer under `untagged`, `flatten` or an internal tag.
    #[track_caller]
    pub fn broadcast_value<T: Serialize + DeserializeOwned>(&self, value: Option<&T>, root: usize) -> Result<T> {
        let bytes = match self.rank() == root {
            true => value.ok_or_else(|| "the root gives no value".to_owned()).and_then(encode),
            false => Ok(Vec::new()),
        };
        let bytes = self.broadcast_inferred(signature::<T>(), bytes.as_deref().map_err(String::clone), root)?;
        Ok(self.decode(&[bytes])?.swap_remove(0))
    }

    /// Returns every rank's `value` on every rank.
    #[track_caller]
    pub fn all_gather_values<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.gather_encoded(value, None)
    }

    /// Returns every rank's `value` on the root, and an empty `Vec` on the others.
    #[track_caller]
    pub fn gather_values<T: Serialize + DeserializeOwned>(&self, value: &T, root: usize) -> Result<Vec<T>> {
        self.gather_encoded(value, Some(root))
    }

    #[track_caller]
    fn gather_encoded<T: Serialize + DeserializeOwned>(&self, value: &T, root: Option<usize>) -> Result<Vec<T>> {
        let (joined, counts) =
            self.gather_inferred(signature::<T>(), encode(value).as_deref().map_err(String::clone), root)?;
        self.decode(&unjoin(&joined, &counts))
    }

    /// Fails on all ranks if it fails on one.
    #[track_caller]
    fn decode<T: DeserializeOwned>(&self, encoded: &[Vec<u8>]) -> Result<Vec<T>> {
        let values: Result<Vec<T>, _> = encoded.iter().map(|bytes| encoding::decode(bytes)).collect();
        self.require(values.as_ref().map(|_| ()).map_err(|error| format!("a value cannot be deserialised: {error}")))?;
        Ok(values.unwrap_or_default())
    }
}
