//! The transports that move bytes for allhands.
