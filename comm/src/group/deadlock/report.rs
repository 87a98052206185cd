//! Putting a deadlock into words.

use super::status::{Kind, Wait};

/// A fault has room for about so many calls.
const MOST_SHOWN: usize = 4;

/// The `cycle` of ranks, each with the call in which it waits for the next, and the usual cure.
pub(super) fn describe(cycle: &[(usize, &Wait)]) -> String {
    let shown = &cycle[..cycle.len().min(MOST_SHOWN)];
    let mut steps: Vec<String> = shown.iter().map(|step| step.0.to_string()).collect();
    steps.extend((shown.len() < cycle.len()).then(|| format!("{} more", cycle.len() - shown.len())));
    let summary = match cycle {
        [(rank, _)] => format!("world rank {rank} waits for itself"),
        _ => format!("world ranks {} → {} wait for each other in a cycle", steps.join(" → "), cycle[0].0),
    };
    let calls: String = shown.iter().map(|(rank, wait)| format!("; world rank {rank} is in {}", wait.text)).collect();
    format!("{summary}{calls}. {}", cure(cycle))
}

fn cure(cycle: &[(usize, &Wait)]) -> &'static str {
    let count = |kinds: &[Kind]| cycle.iter().filter(|step| kinds.contains(&step.1.need.kind)).count();
    let collectives = count(&[Kind::Collective, Kind::Shrink, Kind::Halo]);
    if count(&[Kind::OtherTag]) > 0 {
        "A send and its receive need the same tag. To take messages in another order, use `start_send` or `exchange`"
    } else if count(&[Kind::AnySender]) > 0 {
        "No rank that is left can send to `recv_any`: expect messages only from ranks that still owe one"
    } else if count(&[Kind::Send]) == cycle.len() {
        "A send returns only once its receive has been called: use `send_recv`, `exchange` or `start_send`"
    } else if collectives == cycle.len() {
        "Make the collective calls on different communicators in the same order on all ranks"
    } else if collectives > 0 {
        "Make both ends of a message on the same side of a collective call, or use `start_send` or `start_recv`"
    } else {
        "Each rank waits before it makes the call that another needs: use `send_recv`, `exchange` or `start_recv`"
    }
}
