//! Multi-process conformance and fault tests.
