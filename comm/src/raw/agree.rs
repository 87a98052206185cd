//! Calls that move no data.

use std::fmt::Debug;

use crate::call::Signature;
use crate::{Communicator, Operation, Result};

impl Communicator {
    /// Returns once all ranks have called it.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.agree(Operation::Barrier, Signature::NONE, Ok(()))
    }

    /// Checks that `value` prints the same on all ranks. If not, all get a [mismatch](crate::Error::Mismatch) that
    /// calls it `name` and shows who has what. Equal `HashMap`s and `HashSet`s print in different orders, so pass the
    /// `BTree` kinds.
    ///
    /// ```
    /// let outcomes = allhands::spawn(3, |comm| comm.agree_on("the step count", &(100 + comm.rank() / 2)))?;
    /// let message = outcomes[0].clone().unwrap_err().to_string();
    /// assert!(message.ends_with("gives 101 as the step count, but ranks 0-1 give 100 as the step count"));
    /// # Ok::<(), allhands::Error>(())
    /// ```
    #[track_caller]
    pub fn agree_on(&self, name: &str, value: &(impl Debug + ?Sized)) -> Result<()> {
        self.agree(Operation::Agree, Signature::NONE.with_value(name, &format!("{value:?}")), Ok(()))
    }

    /// Shares the outcome of a local check. If any rank gives a problem, all get it as an
    /// [invalid argument](crate::Error::InvalidArgument), so that none is left waiting for that rank.
    #[track_caller]
    pub fn require(&self, check: Result<(), String>) -> Result<()> {
        let check = check.map_err(|problem| if problem.is_empty() { "a check failed".into() } else { problem });
        self.agree(Operation::Agree, Signature::NONE, check)
    }
}
