//! Collective communication that checks that all ranks agree.
