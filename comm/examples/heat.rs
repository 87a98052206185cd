//! Heat spreads over a plate whose edges are held at zero. How does the final misfit depend on the initial field?
//!
//! It prints the same bits on any number of ranks: `allhands run -n 4 target/debug/examples/heat`.
//!
//! The totals are exact sums. The adjoint of a halo update adds a cell's contributions in an order that depends on
//! the split, so each step is made of two-point sweeps, where there are only two and their order cannot matter.

use allhands::adjoint::{Tape, Var};
use allhands::grid::{Corners, Grid, Halo, Sharding, Split};
use allhands::{Result, exact};

const SHAPE: [usize; 2] = [45, 38];
const STEPS: usize = 50;
/// Mixing in this much of the next cell and then of the previous one is an explicit step with κ Δt / Δx² = 0.16.
const MIX: f64 = 0.2;

/// A smooth bump of height 1 that is zero from `radius` on.
fn bump(index: &[usize], centre: [f64; 2], radius: f64) -> f64 {
    let (x, y) = (index[0] as f64 - centre[0], index[1] as f64 - centre[1]);
    let height = (1.0 - (x * x + y * y) / (radius * radius)).max(0.0);
    height * height
}

/// Mixes into each of the `cells` the one `offset` further on in the local array.
fn sweep<'a>(tape: &mut Tape<'a, f64>, field: Var, cells: &'a [usize], offset: isize) -> Var {
    let pairs = move || cells.iter().map(move |&cell| (cell, cell.wrapping_add_signed(offset)));
    let forward = |[old]: [&[f64]; 1]| {
        let mut new = vec![0.0; old.len()];
        pairs().for_each(|(cell, other)| new[cell] = (1.0 - MIX) * old[cell] + MIX * old[other]);
        new
    };
    tape.local([field], forward, move |_, d_new, [d_old]| {
        for (cell, other) in pairs() {
            d_old[cell] += (1.0 - MIX) * d_new[cell];
            d_old[other] += MIX * d_new[cell];
        }
    })
}

fn main() -> Result<()> {
    let comm = allhands::init()?;
    let grid = Grid::balanced(&comm, &[false, false])?;
    let plate = Sharding::new(&grid, &SHAPE, &[Split::over([0]).halo(1, 1), Split::over([1]).halo(1, 1)])?;
    let halo = Halo::new(&plate, Corners::Without)?;
    let cells: Vec<usize> = plate.cells().map(|(_, position)| position).collect();
    let row = plate.local_shape()[1] as isize;
    let field_of = |value: &dyn Fn(&[usize]) -> f64| {
        let mut field = vec![0.0; plate.local_len()];
        plate.cells().for_each(|(index, position)| field[position] = value(&index));
        field
    };
    let target = field_of(&|index| 0.5 * bump(index, [28.0, 22.0], 14.0));

    // Returns the heat that is left, the misfit ½ Σ (final - target)², and its gradient.
    let solve = |initial: Vec<f64>| -> Result<(f64, f64, Vec<f64>)> {
        let mut tape = Tape::new(&comm);
        let initial = tape.input(initial);
        let mut field = initial;
        for _ in 0..STEPS {
            for offset in [1, -1, row, -row] {
                field = tape.update_halo(&halo, field)?;
                field = sweep(&mut tape, field, &cells, offset);
            }
        }
        let residual: Vec<f64> = tape[field].iter().zip(&target).map(|(value, target)| value - target).collect();
        let gradients = tape.backward(&[(field, &residual)])?;
        // Halo cells on the edge have gradients too, but they are boundary values, not part of the initial field.
        let mut gradient = vec![0.0; plate.local_len()];
        cells.iter().for_each(|&cell| gradient[cell] = gradients[initial][cell]);
        Ok((exact::sum(&comm, &tape[field])?, exact::dot(&comm, &residual, &residual)? / 2.0, gradient))
    };

    let hot_spot = |index: &[usize]| bump(index, [17.0, 15.0], 11.0);
    let change = |index: &[usize]| bump(index, [22.0, 19.0], 16.0);
    let (heat, misfit, gradient) = solve(field_of(&hot_spot))?;
    let norm = exact::dot(&comm, &gradient, &gradient)?.sqrt();
    let slope = exact::dot(&comm, &gradient, &field_of(&change))?;
    let misfit_at = |step: f64| solve(field_of(&|index| hot_spot(index) + step * change(index))).map(|solved| solved.1);
    let difference = (misfit_at(1e-3)? - misfit_at(-1e-3)?) / 2e-3;
    if comm.rank() == 0 {
        println!("heat after {STEPS} steps: {heat:?}");
        println!("misfit: {misfit:?}");
        println!("norm of the gradient: {norm:?}");
        println!("slope by the adjoint: {slope:?}");
        println!("slope by finite differences: {difference:?}");
    }
    Ok(())
}
