//! The way into planning, and a cache of schedules.

use std::sync::{Arc, Mutex};

use allhands::raw::transports::lock;
use rustc_hash::FxHashMap;

use super::bind::bind;
use super::geometry::Geometry;
use super::layout::Layout;
use super::schedule::{Schedule, Shape};
use super::search::search;
use super::stage::Stage;
use crate::lower::Op;

/// The cache is emptied when its schedules cover this many operations, which bounds its memory to a few MiB.
const MAX_CACHED_OPS: usize = 1 << 16;

#[derive(Default)]
struct Cache {
    schedules: FxHashMap<(Vec<Shape>, Layout, Geometry), Arc<Schedule>>,
    ops: usize,
}

/// Makes plans, and remembers their schedules.
#[derive(Default)]
pub(crate) struct Planner(Mutex<Cache>);

impl Planner {
    /// The stages that apply `ops`. `layout` and `gain` are the state's, and are updated to what the stages leave.
    pub fn plan(&self, ops: &[Op], layout: &mut Layout, gain: &mut f64, geometry: &Geometry) -> Vec<Stage> {
        let key = (ops.iter().zip(0..).map(Shape::new).collect::<Vec<_>>(), layout.clone(), *geometry);
        let cached = lock(&self.0).schedules.get(&key).cloned();
        let schedule = cached.unwrap_or_else(|| {
            let schedule = Arc::new(search(&key.0, layout, geometry));
            let mut cache = lock(&self.0);
            if cache.ops > MAX_CACHED_OPS {
                *cache = Cache::default();
            }
            // A schedule without operations still takes room.
            cache.ops += ops.len() + 8;
            cache.schedules.insert(key, Arc::clone(&schedule));
            schedule
        });
        layout.clone_from(&schedule.layout);
        schedule.stages.iter().map(|stage| bind(stage, ops, gain, geometry.lanes())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Precision;
    use crate::plan::stage::{Action, Matrices};

    #[test]
    fn operations_of_one_shape_share_a_schedule_but_not_their_numbers() {
        let (planner, geometry) = (Planner::default(), Geometry::gpu(Precision::F64, 1 << 16));
        for (slot, tan, schedules) in [(0, 0.5, 1), (0, -2.0, 1), (1, 0.5, 2)] {
            let mut gain = 1.0;
            let stages =
                planner.plan(&[Op::Rotate { slot, tan }], &mut Layout::new(12, &geometry), &mut gain, &geometry);
            let [Stage::Pass(pass)] = &stages[..] else { panic!("{stages:?}") };
            let Action::Multiply { matrices: Matrices::Rotations(all), .. } = &pass.sweeps[0].action else {
                panic!("{pass:?}")
            };
            assert_eq!(all[..], [(0, tan)]);
            assert_eq!((planner.0.lock().unwrap().schedules.len(), gain), (schedules, (1.0 + tan * tan).sqrt()));
        }
    }
}
