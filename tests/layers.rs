//! The diagrams of the manual are the layers of the source: each module imports only from the rows below its own.
//!
//! A diagram is a `text` block whose first line is a source folder. Each further line is a row: modules with ` | `
//! between them and then, after two spaces, their jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use syn::visit::Visit;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

/// The Rust files under `folder`, relative to it, apart from those of commands.
fn files(folder: &str) -> Vec<PathBuf> {
    let folder = Path::new(ROOT).join(folder);
    let all = walkdir::WalkDir::new(&folder).into_iter().map(|entry| entry.unwrap().into_path());
    let relative = all.filter_map(|path| Some(path.strip_prefix(&folder).ok()?.to_owned()));
    relative.filter(|path| path.extension().is_some_and(|end| end == "rs") && !path.starts_with("bin")).collect()
}

/// The row of each module in the diagram of `folder`, from 0 at the top.
fn diagram(folder: &str) -> BTreeMap<String, usize> {
    let page = read("docs/architecture.md");
    let (_, rest) = page.split_once(&format!("```text\n{folder}\n")).expect("there is a diagram");
    let rows = rest.lines().take_while(|line| *line != "```").map(|line| line.trim().split("  ").next().unwrap());
    let modules = rows.enumerate().flat_map(|(row, names)| names.split(" | ").map(move |name| (name.into(), row)));
    modules.fold(BTreeMap::new(), |mut all, (name, row)| {
        assert_eq!(all.insert(name, row), None, "row {row} of {folder} repeats a module");
        all
    })
}

/// All the paths in a file outside its unit tests and macros, with `use` trees spelt out.
#[derive(Default)]
struct Paths(Vec<Vec<String>>);

impl Paths {
    fn of(text: &str) -> Vec<Vec<String>> {
        let mut paths = Self::default();
        paths.visit_file(&syn::parse_file(text).unwrap());
        paths.0
    }

    fn add_tree(&mut self, prefix: &[String], tree: &syn::UseTree) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            syn::UseTree::Path(path) => self.add_tree(&with(&path.ident), &path.tree),
            syn::UseTree::Name(syn::UseName { ident }) | syn::UseTree::Rename(syn::UseRename { ident, .. }) => {
                self.0.push(with(ident))
            }
            syn::UseTree::Glob(_) => self.0.push(prefix.to_vec()),
            syn::UseTree::Group(group) => group.items.iter().for_each(|item| self.add_tree(prefix, item)),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        syn::visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if item.ident != "tests" {
            syn::visit::visit_item_mod(self, item);
        }
    }
}

/// The top-level module that `file` belongs to, and how many modules deep it is.
fn module_of(file: &Path) -> (String, usize) {
    let depth = file.components().count() - usize::from(file.ends_with("mod.rs"));
    (file.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs").into(), depth)
}

#[test]
fn modules_import_only_from_lower_layers() {
    let mut faults = BTreeSet::new();
    for folder in ["transports/src", "comm/src", "sim/src"] {
        let (rows, mut files) = (diagram(folder), files(folder));
        files.retain(|file| file != Path::new("lib.rs") && !file.ends_with("tests.rs"));
        let modules: BTreeSet<String> = files.iter().map(|file| module_of(file).0).collect();
        assert_eq!(modules, rows.keys().cloned().collect(), "the modules of {folder}, and those of its diagram");
        // An item that the crate's root exports counts as part of the module that it comes from.
        let exports = Paths::of(&read(format!("{folder}/lib.rs")));
        let home = |name: &String| {
            let export = exports.iter().find(|path| path.last() == Some(name) && rows.contains_key(&path[0]));
            rows.get_key_value(if rows.contains_key(name) { name } else { &export?[0] })
        };
        for file in files {
            let (module, depth) = module_of(&file);
            for path in Paths::of(&read(Path::new(folder).join(&file))) {
                let supers = path.iter().take_while(|name| *name == "super").count();
                let from_root =
                    if path[0] == "crate" { path.get(1) } else { path.get(depth).filter(|_| supers == depth) };
                if let Some((other, &row)) = from_root.and_then(home)
                    && *other != module
                    && row <= rows[&module]
                {
                    faults.insert(format!("{folder}/{} imports {} from {other}", file.display(), path.join("::")));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn transports_are_named_only_at_start_up_and_nccl_only_in_one_folder() {
    for file in files("comm/src").into_iter().filter(|file| file != Path::new("lib.rs")) {
        let (module, text) = (module_of(&file).0, read(Path::new("comm/src").join(&file)));
        assert!(module == "device" || !text.contains(r#"feature = "nccl""#), "{file:?} tests the feature");
        for path in Paths::of(&text) {
            let names_a_transport = match &path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
                ["allhands_transports", "mpi" | "threads", ..] | [.., "Transport", "Mpi" | "Custom"] => true,
                // The test kit starts processes, but makes no link among them.
                ["allhands_transports", "processes", ..] => module != "testing",
                [.., "local", "Group"] => module != "links",
                _ => false,
            };
            assert!(module == "start" || !names_a_transport, "{file:?} names {}", path.join("::"));
        }
    }
}
