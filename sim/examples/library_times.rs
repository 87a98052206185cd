//! Times whole simulations through the library: `library_times f32|f64 FILE.qasm...`
//!
//! Prints "file seconds" per line: the best time of repeated runs of a parsed circuit, with planning, allocation and
//! 1000 shots.

use std::time::{Duration, Instant};

use allhands_sim::{Circuit, Precision, Simulator};

const TIME_PER_FILE: Duration = Duration::from_millis(100);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let precision = match arguments.next().as_deref() {
        Some("f32") => Precision::F32,
        Some("f64") => Precision::F64,
        _ => return Err("usage: library_times f32|f64 FILE.qasm...".into()),
    };
    let comm = allhands::init()?;
    let simulator = Simulator::new(&comm).precision(precision);
    for file in arguments {
        let (circuit, first) = (Circuit::from_qasm_file(&file)?, Instant::now());
        let mut best = Duration::MAX;
        while first.elapsed() < TIME_PER_FILE {
            let start = Instant::now();
            simulator.run(&circuit)?;
            best = best.min(start.elapsed());
        }
        println!("{file} {:.6}", best.as_secs_f64());
    }
    Ok(())
}
