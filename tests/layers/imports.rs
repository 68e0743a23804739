//! Reads which modules a crate's source files name.

use std::{
    fs,
    path::{Path, PathBuf},
};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// A path from the root of its crate, such as `["etcd", "admin"]`.
pub type ItemPath = Vec<String>;

pub struct SourceFile {
    pub file: PathBuf,
    pub module: ItemPath,
    /// Each path in the file that starts with `crate` or `super`.
    pub imports: Vec<ItemPath>,
    /// Each path in the file that starts with `std`, without that word.
    pub std_imports: Vec<ItemPath>,
}

/// Every file below a crate's `src`. Tests are left out, since they may use any layer.
pub fn read_crate(src: &Path) -> Vec<SourceFile> {
    let mut files = Vec::new();
    read_folder(src, &[], &mut files);
    files
}

fn read_folder(folder: &Path, module: &[String], files: &mut Vec<SourceFile>) {
    for entry in fs::read_dir(folder).unwrap() {
        let file = entry.unwrap().path();
        let name = file.file_stem().unwrap().to_str().unwrap();
        let mut module = module.to_vec();
        if !["mod", "lib", "main"].contains(&name) {
            module.push(name.to_owned());
        }

        if file.is_dir() {
            read_folder(&file, &module, files);
        } else if !name.ends_with("tests") {
            let text = fs::read_to_string(&file).unwrap();
            files.push(SourceFile::parse(file, module, &text));
        }
    }
}

impl SourceFile {
    pub fn parse(file: PathBuf, module: ItemPath, text: &str) -> SourceFile {
        let mut source = SourceFile {
            file,
            module,
            imports: Vec::new(),
            std_imports: Vec::new(),
        };
        source.scan(text.parse().unwrap());
        source
    }

    fn scan(&mut self, tokens: TokenStream) {
        let tokens = Vec::from_iter(tokens);
        let mut rest = &tokens[..];
        while let Some((first, after)) = rest.split_first() {
            rest = match (first, after) {
                (_, [name, _body, after @ ..]) if is(first, "mod") && is(name, "tests") => after,
                (TokenTree::Group(group), _) => {
                    self.scan(group.stream());
                    after
                }
                (TokenTree::Ident(_), _) => {
                    let (paths, after) = paths_at(rest);
                    paths.into_iter().for_each(|path| self.note(path));
                    after
                }
                _ => after,
            };
        }
    }

    fn note(&mut self, path: ItemPath) {
        match path[0].as_str() {
            "std" => self.std_imports.push(path[1..].to_vec()),
            "crate" => self.imports.push(path[1..].to_vec()),
            "super" if path.len() > 1 => {
                let levels = path.iter().take_while(|word| *word == "super").count();
                let ancestor = &self.module[..self.module.len().saturating_sub(levels)];
                self.imports.push([ancestor, &path[levels..]].concat());
            }
            _ => {}
        }
    }
}

/// Reads `a::b` or `a::{b, c::d}` from the start of the tokens. Also returns the tokens after it.
fn paths_at(tokens: &[TokenTree]) -> (Vec<ItemPath>, &[TokenTree]) {
    match tokens {
        [TokenTree::Ident(word), colon, second_colon, after @ ..]
            if is(colon, ":") && is(second_colon, ":") =>
        {
            let (mut paths, after) = paths_at(after);
            for path in &mut paths {
                path.insert(0, word.to_string());
            }
            (paths, after)
        }
        [TokenTree::Ident(word), after @ ..] => (vec![vec![word.to_string()]], after),
        [TokenTree::Group(list), after @ ..] if list.delimiter() == Delimiter::Brace => {
            let tokens = Vec::from_iter(list.stream());
            let entries = tokens.split(|token| is(token, ","));
            let paths = entries
                .filter(|entry| !entry.is_empty())
                .flat_map(|entry| paths_at(entry).0);
            (paths.collect(), after)
        }
        // A glob or a type argument ends the path.
        _ => (vec![Vec::new()], tokens),
    }
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

#[test]
fn imports_are_found_in_lists_and_expressions_but_not_in_text_or_tests() {
    let text = r#"
        use crate::{api::{self, Node}, disk::*};
        use super::{super::ring::Ring, store};
        // crate::comment
        pub(super) fn f() { println!("crate::text", crate::text::printable::<u8>(std::fs::x)); }
        mod tests { use crate::daemon; }
    "#;
    let module = vec!["agent".to_owned(), "observe".to_owned()];
    let source = SourceFile::parse(PathBuf::new(), module, text);
    assert_eq!(
        Vec::from_iter(source.imports.iter().map(|path| path.join("::"))),
        [
            "api::self",
            "api::Node",
            "disk",
            "ring::Ring",
            "agent::store",
            "text::printable"
        ]
    );
    assert_eq!(source.std_imports, [["fs", "x"]]);
}
