//! How sampled outcomes become count keys.

use rustc_hash::FxHashMap;

use super::Counts;
use super::branch::{Branch, Measurement};
use super::random::NoiseRng;
use crate::circuit::Bit;
use crate::method::{Compiler, Sample};

/// The count keys at the end of one branch. Some of their digits are known by then, and the others are sampled.
pub(super) struct KeyFormat {
    /// The qubits to sample, descending.
    pub qubits: Vec<u32>,
    /// The key of outcome 0.
    template: Vec<u8>,
    /// Each column that shows a sampled qubit, with that qubit's bit in an outcome.
    sampled: Vec<(usize, u32)>,
    /// For each measurement with a readout error, the columns that show it and the probabilities that a 0 and a 1 flip.
    readout_errors: Vec<(Vec<usize>, [f64; 2])>,
}

impl KeyFormat {
    pub fn new(branch: &Branch<impl Compiler>) -> Self {
        let (registers, width) = (branch.cursor.registers(), branch.deferred.len());
        // The columns that show a measurement whose result the cursor has not been told.
        let (mut template, mut shown) = (Vec::new(), Vec::new());
        if (branch.has_measured || width == 0) && registers.iter().any(|register| !register.is_empty()) {
            let mut open = branch.open_measurements();
            open.sort_unstable_by_key(|measurement| measurement.id);
            for (position, register) in registers.iter().rev().enumerate() {
                template.extend((position > 0).then_some(b' '));
                for &bit in register.iter().rev() {
                    if let Bit::Measured(id) = bit {
                        shown.push((open[open.partition_point(|measurement| measurement.id < id)], template.len()));
                    }
                    template.push(b'0' + u8::from(bit == Bit::Known(true)));
                }
            }
        } else {
            template.resize(width, b'0');
            shown.extend((0..width).map(|id| (Measurement { id, qubit: id as u32, value: None }, width - 1 - id)));
        }

        shown.sort_unstable_by_key(|(measurement, _)| (measurement.qubit, measurement.id));
        let (mut qubits, mut sampled) = (Vec::new(), Vec::new());
        for &(Measurement { qubit, value, .. }, column) in &shown {
            if let Some(value) = value.or(branch.compiler.known_value(qubit)) {
                template[column] += u8::from(value);
            } else {
                qubits.extend((qubits.last() != Some(&qubit)).then_some(qubit));
                sampled.push((column, qubits.len() as u32 - 1));
            }
        }
        qubits.reverse();
        let readout_errors = shown.chunk_by(|a, b| a.0.id == b.0.id).filter_map(|copies| {
            let flips = branch.settings.noise.readout_error(copies[0].0.qubit)?;
            Some((copies.iter().map(|&(_, column)| column).collect(), flips))
        });
        Self { qubits, template, sampled, readout_errors: readout_errors.collect() }
    }

    /// Appends the key of `outcome`, without readout errors.
    pub fn append_key(&self, outcome: u64, keys: &mut Vec<u8>) {
        let start = keys.len();
        keys.extend_from_slice(&self.template);
        let key = &mut keys[start..];
        self.sampled.iter().for_each(|&(column, bit)| key[column] += (outcome >> bit & 1) as u8);
    }

    /// Appends the samples to `counts`, with readout errors.
    pub fn count(&self, samples: &[Sample], rng: &mut NoiseRng, counts: &mut Counts) {
        let mut keys = Vec::with_capacity(samples.len() * self.template.len());
        // Each measurement skips ahead to the `next` shot that it may flip, so shots without errors cost nothing. It
        // skips by the larger of its two probabilities, and a second draw corrects for that.
        let larger = |flips: &[f64; 2]| flips[0].max(flips[1]);
        let mut next: Vec<_> =
            self.readout_errors.iter().map(|error| rng.shots_until_error(larger(&error.1))).collect();
        let (mut end, mut misread) = (0, FxHashMap::<Vec<u8>, u64>::default());
        for sample in samples {
            let mut clean = sample.shots;
            end += sample.shots;
            while let Some(shot) = next.iter().copied().min().filter(|&shot| shot < end) {
                let start = keys.len();
                self.append_key(sample.outcome, &mut keys);
                for ((columns, flips), next) in self.readout_errors.iter().zip(&mut next).filter(|due| *due.1 == shot) {
                    if rng.uniform() * larger(flips) < flips[usize::from(keys[start + columns[0]] - b'0')] {
                        columns.iter().for_each(|column| keys[start + column] ^= 1);
                    }
                    *next = rng.shots_until_error(larger(flips)).saturating_add(shot + 1);
                }
                *misread.entry(keys.split_off(start)).or_default() += 1;
                clean -= 1;
            }
            if clean > 0 {
                self.append_key(sample.outcome, &mut keys);
                counts.shots.push(clean);
            }
        }
        for (key, shots) in misread {
            keys.extend(key);
            counts.shots.push(shots);
        }
        counts.keys.push_str(str::from_utf8(&keys).expect("keys are digits and spaces"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Circuit;
    use crate::run::settings::Settings;

    #[test]
    fn keys_of_forty_qubits_follow_the_registers() {
        let source =
            "qubit[40] q; bit[36] a; bit[5] b; h q; a = measure q[4:39]; b[4] = measure q[0]; b[0] = measure q[3];";
        let (circuit, settings) = (Circuit::from_qasm(source).unwrap(), Settings::default());
        let mut branch = Branch::root(&settings, &circuit, settings.method.compiler(40, false)).unwrap();
        branch.next_segment().unwrap();
        let format = KeyFormat::new(&branch);
        assert_eq!(format.qubits.len(), 38);

        // The outcome's bits are qubits 39 down to 3, and then qubit 0.
        let samples = [1 << 37 | 1, 1 << 33 | 2].map(|outcome| Sample { outcome, shots: 4, weight: 0.5 });
        let mut counts = Counts::default();
        format.count(&samples, &mut NoiseRng::new(branch.stream), &mut counts);
        let keys = [format!("10000 {:036b}", 1_u64 << 35), format!("00001 {:036b}", 1_u64 << 31)];
        assert_eq!(counts.iter().map(|(key, _)| key).collect::<Vec<_>>(), keys);
    }
}
