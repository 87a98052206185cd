//! Comparing 2×2 matrices, and changing those that gates hold.

use super::{Gate, Matrix2};
use crate::matrix::{ZERO, tabulate};

/// The largest difference between two entries in the same place.
pub(super) fn distance(a: &Matrix2, b: &Matrix2) -> f64 {
    a.as_flattened().iter().zip(b.as_flattened()).map(|(a, b)| (a - b).norm()).fold(0.0, f64::max)
}

impl Gate {
    pub(super) fn plain(matrix: Matrix2, target: u32) -> Self {
        Self { matrix, target, controls: Default::default(), derivatives: Vec::new() }
    }

    /// A gate that is diagonal only for the present values of its parameters does not count.
    pub(crate) fn is_diagonal(&self) -> bool {
        let is_diagonal = |matrix: &Matrix2| matrix[0][1] == ZERO && matrix[1][0] == ZERO;
        is_diagonal(&self.matrix) && self.derivatives.iter().all(|(_, derivative)| is_diagonal(derivative))
    }

    /// Adds `factor × matrix` to the derivative by `parameter`.
    pub(super) fn add_derivative(&mut self, parameter: usize, factor: f64, matrix: &Matrix2) {
        let position = self.derivatives.binary_search_by_key(&parameter, |entry| entry.0).unwrap_or_else(|position| {
            self.derivatives.insert(position, (parameter, [[ZERO; 2]; 2]));
            position
        });
        let sum = &mut self.derivatives[position].1;
        *sum = tabulate(|row, column| sum[row][column] + factor * matrix[row][column]);
    }

    /// Applies a real-linear map to the matrix, and so also to its derivatives.
    pub(super) fn map(&mut self, map: impl Fn(&Matrix2) -> Matrix2) {
        self.matrix = map(&self.matrix);
        self.derivatives.iter_mut().for_each(|(_, derivative)| *derivative = map(derivative));
    }
}
