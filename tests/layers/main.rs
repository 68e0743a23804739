//! Holds the source to the layers that `docs/architecture.md` draws.

mod imports;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use imports::{ItemPath, SourceFile, read_crate};

/// The two modules of the core crate, which `src/lib.rs` imports under these names.
const CORE: [&str; 2] = ["plan", "model"];

fn source_of(src: &str) -> Vec<SourceFile> {
    read_crate(&Path::new(env!("CARGO_MANIFEST_DIR")).join(src))
}

/// Each module's row in the table of layers, counted from the top.
fn documented_rows() -> BTreeMap<&'static str, usize> {
    let page = include_str!("../../docs/architecture.md");
    let (_, section) = page.split_once("## The layers").unwrap();
    let table = section
        .lines()
        .skip_while(|line| !line.starts_with("| `"))
        .take_while(|line| line.starts_with("| `"));

    let mut rows = BTreeMap::new();
    for (row, line) in table.enumerate() {
        let modules = line.split('|').nth(1).unwrap();
        for module in modules.split(',') {
            rows.insert(module.trim().trim_matches('`'), row);
        }
    }
    rows
}

#[test]
fn every_module_has_a_row() {
    let files = source_of("src");
    let top_level = files.iter().filter_map(|source| source.module.first());
    let modules = BTreeSet::from_iter(top_level.map(String::as_str).chain(CORE));
    assert_eq!(modules, documented_rows().into_keys().collect());
}

#[test]
fn a_module_imports_only_the_rows_below_its_own() {
    let rows = documented_rows();
    let mut breaches = BTreeSet::new();
    for source in source_of("src").iter().chain(&source_of("crates/core/src")) {
        let Some(own) = source.module.first() else {
            continue;
        };
        for other in source.imports.iter().filter_map(|path| path.first()) {
            if other != own && rows[other.as_str()] <= rows[own.as_str()] {
                breaches.insert(format!("{} imports {other}", source.file.display()));
            }
        }
    }
    assert!(breaches.is_empty(), "{breaches:#?}");
}

/// For each module, the modules beside it that it or any of its children names.
type Siblings = BTreeMap<ItemPath, BTreeSet<ItemPath>>;

fn imports_among_siblings(files: &[SourceFile]) -> Siblings {
    let mut siblings = Siblings::new();
    for source in files {
        for import in &source.imports {
            let mut words = source.module.iter().zip(import);
            if let Some(fork) = words.position(|(own, other)| own != other) {
                let importer = source.module[..=fork].to_vec();
                let imported = import[..=fork].to_vec();
                siblings.entry(importer).or_default().insert(imported);
            }
        }
    }
    siblings
}

/// Takes away the modules that import none of the rest, until only circles and their users remain.
fn circles_in(mut siblings: Siblings) -> Vec<String> {
    loop {
        let remaining = BTreeSet::from_iter(siblings.keys().cloned());
        siblings.retain(|_, imported| !imported.is_disjoint(&remaining));
        if siblings.len() == remaining.len() {
            return remaining.iter().map(|path| path.join("::")).collect();
        }
    }
}

#[test]
fn no_modules_of_one_folder_import_each_other_in_a_circle() {
    for src in ["src", "crates/core/src"] {
        let circles = circles_in(imports_among_siblings(&source_of(src)));
        assert!(circles.is_empty(), "in {src}: {circles:#?}");
    }
}

#[test]
fn the_core_has_no_runtime_no_io_and_no_clock() {
    let manifest = include_str!("../../crates/core/Cargo.toml");
    let (_, dependencies) = manifest.split_once("[dependencies]\n").unwrap();
    let names = dependencies
        .lines()
        .map_while(|line| line.split_once(" = "));
    let names = Vec::from_iter(names.map(|(name, _)| name));
    assert_eq!(names, ["serde", "thiserror"]);

    for source in source_of("crates/core/src") {
        for path in &source.std_imports {
            let path = Vec::from_iter(path.iter().map(String::as_str));
            let is_pure = match path[..] {
                ["env" | "fs" | "io" | "os" | "process" | "thread", ..] => false,
                ["time", item, ..] => item == "Duration",
                ["net", item, ..] => item.ends_with("Addr"),
                // Their order differs from run to run, and a simulation has to replay.
                ["collections", "HashMap" | "HashSet", ..] => false,
                _ => true,
            };
            assert!(is_pure, "{} uses {path:?}", source.file.display());
        }
    }
}
