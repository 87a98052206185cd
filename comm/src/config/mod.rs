//! What the program and its environment have chosen: settings, path rules, and the tables that result.

mod builtin;
mod path;
mod rules;
mod settings;

pub(crate) use builtin::{Situation, route};
pub(crate) use path::Tables;
pub use path::{Algorithm, Path, Reason, Transport};
pub(crate) use rules::{Rule, Tuning, parse_rules, parse_size};
pub(crate) use settings::{Settings, WaitHook};
