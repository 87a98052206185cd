//! How sampled outcomes become count keys.

use rustc_hash::FxHashMap;

use super::Counts;
use super::branch::{Branch, Reading};
use super::draws::Dice;
use crate::circuit::Bit;
use crate::state::Sample;

pub(super) struct KeyFormat {
    /// The slots to sample, by descending qubit.
    pub slots: Vec<u32>,
    /// The key of outcome 0.
    template: Vec<u8>,
    /// The characters that come from the outcome, with the bit that each shows.
    digits: Vec<(usize, u32)>,
    /// For each measurement that can be misread, the characters that show it and its chances for a 0 and a 1.
    fallible: Vec<(Vec<usize>, [f64; 2])>,
}

impl KeyFormat {
    pub fn new(branch: &Branch) -> Self {
        // Each character's measurement, or else the character itself.
        let mut characters: Vec<Result<Reading, u8>> = Vec::new();
        let registers = branch.cursor.registers();
        if (branch.has_measured || branch.wires().qubits() == 0)
            && registers.iter().any(|register| !register.is_empty())
        {
            let mut readings = branch.readings();
            readings.sort_unstable_by_key(|reading| reading.id);
            for (position, register) in registers.iter().rev().enumerate() {
                characters.extend((position > 0).then_some(Err(b' ')));
                characters.extend(register.iter().rev().map(|bit| match *bit {
                    Bit::Known(value) => Err(b'0' + u8::from(value)),
                    Bit::Measured(id) => Ok(readings[readings.partition_point(|reading| reading.id < id)]),
                }));
            }
        } else {
            characters
                .extend((0..branch.wires().qubits()).rev().map(|id| Ok(Reading { id, qubit: id as u32, value: None })));
        }

        let known = |reading: &Reading| reading.value.or(branch.wires().classical(reading.qubit));
        let mut shown: Vec<_> =
            characters.iter().zip(0..).filter_map(|(character, column)| Some((character.ok()?, column))).collect();
        shown.sort_unstable_by_key(|(reading, _)| (reading.qubit, reading.id));
        let (mut qubits, mut digits) = (Vec::new(), Vec::new());
        for (reading, column) in shown.iter().filter(|(reading, _)| known(reading).is_none()) {
            qubits.extend((qubits.last() != Some(&reading.qubit)).then_some(reading.qubit));
            digits.push((*column, qubits.len() as u32 - 1));
        }
        qubits.reverse();
        let fallible = shown.chunk_by(|a, b| a.0.id == b.0.id).filter_map(|copies| {
            branch
                .noise
                .misreading(copies[0].0.qubit)
                .map(|chances| (copies.iter().map(|copy| copy.1).collect(), chances))
        });
        let template = characters.iter().map(|character| {
            character.map_or_else(|fixed| fixed, |reading| b'0' + u8::from(known(&reading) == Some(true)))
        });
        Self { slots: branch.slots(&qubits), template: template.collect(), digits, fallible: fallible.collect() }
    }

    /// Appends the key of `outcome`, as it is without misreading.
    pub fn key(&self, outcome: u64, keys: &mut Vec<u8>) {
        let start = keys.len();
        keys.extend_from_slice(&self.template);
        let key = &mut keys[start..];
        self.digits.iter().for_each(|&(column, digit)| key[column] += (outcome >> digit & 1) as u8);
    }

    pub fn write(&self, samples: &[Sample], dice: &mut Dice, counts: &mut Counts) {
        let mut keys = Vec::with_capacity(samples.len() * self.template.len());
        // Each measurement jumps from one shot that it may misread to the next, so clean shots cost nothing.
        let most = |chances: &[f64; 2]| chances[0].max(chances[1]);
        let mut next: Vec<_> = self.fallible.iter().map(|(_, chances)| dice.failures(most(chances))).collect();
        let (mut end, mut misread) = (0, FxHashMap::<Vec<u8>, u64>::default());
        for sample in samples {
            let mut clean = sample.shots;
            end += sample.shots;
            while let Some(shot) = next.iter().copied().min().filter(|&shot| shot < end) {
                let start = keys.len();
                self.key(sample.outcome, &mut keys);
                for ((columns, chances), next) in self.fallible.iter().zip(&mut next).filter(|(_, next)| **next == shot)
                {
                    if dice.uniform() * most(chances) < chances[usize::from(keys[start + columns[0]] - b'0')] {
                        columns.iter().for_each(|column| keys[start + column] ^= 1);
                    }
                    *next = dice.failures(most(chances)).saturating_add(shot + 1);
                }
                *misread.entry(keys.split_off(start)).or_default() += 1;
                clean -= 1;
            }
            if clean > 0 {
                self.key(sample.outcome, &mut keys);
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
    use crate::circuit::Wanted;
    use crate::lower::Wires;
    use crate::{Circuit, Noise};

    #[test]
    fn keys_of_forty_qubits_follow_the_registers() {
        let source =
            "qubit[40] q; bit[36] a; bit[5] b; h q; a = measure q[4:39]; b[4] = measure q[0]; b[0] = measure q[3];";
        let (circuit, noise) = (Circuit::from_qasm(source).unwrap(), Noise::default());
        let mut branch =
            Branch::root(circuit.cursor(&[], Wanted::default()).unwrap(), &noise, Wires::new(40), 8).unwrap();
        branch.segment().unwrap();
        let format = KeyFormat::new(&branch);
        assert_eq!(format.slots.len(), 38);

        // The outcome's bits are qubits 39 down to 3, and then qubit 0.
        let samples = [1 << 37 | 1, 1 << 33 | 2].map(|outcome| Sample { outcome, shots: 4, weight: 0.5 });
        let mut counts = Counts::default();
        format.write(&samples, &mut Dice::new(branch.stream), &mut counts);
        let keys = [format!("10000 {:036b}", 1_u64 << 35), format!("00001 {:036b}", 1_u64 << 31)];
        assert_eq!(counts.iter().map(|(key, _)| key).collect::<Vec<_>>(), keys);
    }
}
