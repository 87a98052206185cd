//! The one name by which noise models know a gate that can be written in several ways.

/// Each row is a gate with no control, then with one, and so on. Each entry has its standard name first, and then its
/// other names. Letter case does not count, so `CX`, `U`, `Rz` and `ZZ` need no entry.
static FAMILIES: &[&[&[&str]]] = &[
    &[&["x"], &["cx", "cnot"], &["ccx", "ccnot"], &["c3x"], &["c4x"]],
    &[&["y"], &["cy"]],
    &[&["z"], &["cz"], &["ccz"]],
    &[&["h"], &["ch"]],
    &[&["s"], &["cs"]],
    &[&["sdg", "si"], &["csdg"]],
    &[&["tdg", "ti"]],
    &[&["sx", "v"], &["csx", "cv"], &[], &["c3sx", "c3sqrtx"]],
    &[&["sxdg", "vi"]],
    &[&["id", "i"]],
    &[&["rx"], &["crx"]],
    &[&["ry"], &["cry"]],
    &[&["rz"], &["crz"]],
    &[&["r", "prx", "u1q"]],
    &[&["gphase", "global_phase"], &["p", "phase", "u1", "phaseshift"], &["cp", "cphase", "cu1", "cphaseshift"]],
    &[&["u", "u3"], &["cu", "cu3"]],
    &[&["swap"], &["cswap"]],
    &[&["rxx", "xx"]],
    &[&["ryy", "yy"]],
    &[&["rzz", "zz"]],
    &[&["rc3x", "rcccx"]],
];

/// The standard names of a gate as it is, with one more control, and so on, as far as the table has them.
pub(crate) fn standard_names(gate: &str) -> impl Iterator<Item = Option<&'static str>> {
    let is_gate = |names: &&[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(gate));
    let forms = FAMILIES.iter().find_map(|family| Some(&family[family.iter().position(is_gate)?..]));
    forms.into_iter().flatten().map(|names| names.first().copied())
}
