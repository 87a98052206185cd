//! Benchmarks of allhands and its simulator.
